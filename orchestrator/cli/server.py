"""Serving until a signal comes."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TextIO

from phaseline.orchestrator.api.server import serving
from phaseline.orchestrator.cli.logs import log_to_stderr
from phaseline.orchestrator.cli.process import reserve_stdout, run_async
from phaseline.orchestrator.cli.project import check_together, definitions_in, skills_for
from phaseline.orchestrator.cli.service_settings import service_configs
from phaseline.orchestrator.cli.settings import Settings
from phaseline.orchestrator.client.sources import DefinitionFile
from phaseline.orchestrator.runtime.engine import Options, open_engine

logger = logging.getLogger("phaseline")


def serve_with(settings: Settings) -> None:
    stdout = reserve_stdout()
    log_to_stderr("%(asctime)s %(levelname)s %(message)s")
    services = service_configs(settings.services)
    files = definitions_in(settings.definitions) if settings.definitions else []
    if settings.definitions and not files:
        logger.warning("there is no definition in %s", settings.definitions)
    check_together(files, settings.engine_limits)
    skills = skills_for(files, settings.skills)
    options = Options(settings.data_dir, skills, settings.vfs, settings.engine_limits, services, isolate_skills=True)
    run_async(_serve(options, files, settings, stdout))


async def _serve(options: Options, files: Sequence[DefinitionFile], settings: Settings, stdout: TextIO) -> None:
    async with open_engine(options) as engine:
        for file in files:
            await engine.definitions.submit(file.data, name=str(file.path), default_id=file.default_id)
        async with serving(engine, settings.host, settings.port, settings.token, public_url=settings.public_url) as url:
            print(f"Phaseline is serving at {url}", file=stdout, flush=True)
            await asyncio.Event().wait()
