"""`python -m phaseline` is the `phaseline` command."""

from phaseline.orchestrator.cli.main import main

main()
