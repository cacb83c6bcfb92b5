"""What the Phaseline rows that span processes start beside the engine."""

import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # deploy/ is no part of the installed package.

from deploy.local.kafka import Kafka
from deploy.local.process import HOST, Process, free_ports

_SKILLS = Path(__file__).with_name("phaseline_w9.py").resolve()


def start_servers(stack: ExitStack, variant: str, target: str) -> dict[str, Any]:
    """The arguments that connect an `Orchestrator` to them. `target` names the service or the queue."""
    folder = Path(stack.enter_context(TemporaryDirectory(prefix="w9-servers-")))

    def executor(*flags: str) -> None:
        command = [sys.executable, "-m", "phaseline", "executor", "--skills", str(_SKILLS), *flags]
        stack.enter_context(Process(folder / "executor", command, "Phaseline is "))

    if variant == "service":
        (port,) = free_ports(1)
        executor("--port", str(port))
        return {"services": {target: f"http://{HOST}:{port}"}}
    kafka, blobs = stack.enter_context(Kafka(folder, optimize=True)), str(folder / "blobs")
    if variant == "worker":
        executor("--kafka", kafka.address, "--queue", target, "--vfs", blobs)
    return {"kafka": kafka.address, "vfs": blobs}
