"""Serving until a signal comes, or the journal stops for good."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TextIO

from phaseline.orchestrator.api.server import serving
from phaseline.orchestrator.cli.kafka_settings import kafka_config
from phaseline.orchestrator.cli.logs import log_to_stderr
from phaseline.orchestrator.cli.process import reserve_stdout, run_async
from phaseline.orchestrator.cli.project import check_together, definitions_in, skills_for
from phaseline.orchestrator.cli.service_settings import service_configs
from phaseline.orchestrator.cli.settings import Settings
from phaseline.orchestrator.client.sources import DefinitionFile
from phaseline.orchestrator.core.errors import Unavailable
from phaseline.orchestrator.runtime.engine import Engine, Options, open_engine

logger = logging.getLogger("phaseline")

_SUBMIT_AGAIN_S = 2


def serve_with(settings: Settings) -> None:
    stdout = reserve_stdout()
    log_to_stderr("%(asctime)s %(levelname)s %(message)s")
    services = service_configs(settings.services)
    kafka = kafka_config(settings.kafka) if settings.kafka else None
    files = definitions_in(settings.definitions) if settings.definitions else []
    if settings.definitions and not files:
        logger.warning("there is no definition in %s", settings.definitions)
    check_together(files, settings.engine_limits)
    skills = skills_for(files, settings.skills)
    options = Options(
        settings.data_dir, skills, settings.vfs, settings.engine_limits, services, kafka, isolate_skills=True
    )
    run_async(_serve(options, files, settings, stdout))


async def _serve(options: Options, files: Sequence[DefinitionFile], settings: Settings, stdout: TextIO) -> None:
    async with open_engine(options) as engine:
        # A node listens first, so that a health check does not kill it in the middle of a long rebuild.
        engine.is_starting = options.kafka is not None
        if not engine.is_starting:
            await _submit(engine, files)
        async with serving(engine, settings.host, settings.port, settings.token, public_url=settings.public_url) as url:
            if engine.is_starting:
                await _join(engine, files)
            print(f"Phaseline is serving at {url}", file=stdout, flush=True)
            raise Unavailable(await asyncio.shield(engine.journal.failure))


async def _join(engine: Engine, files: Sequence[DefinitionFile]) -> None:
    """An outage now is waited out, as it would be a moment later."""
    while engine.is_starting:
        await engine.journal.catch_up(patiently=True)
        try:
            await _submit(engine, files)
            engine.is_starting = False
        except Unavailable as outage:
            logger.warning("the definitions cannot be submitted yet: %s", outage)
            await asyncio.sleep(_SUBMIT_AGAIN_S)


async def _submit(engine: Engine, files: Sequence[DefinitionFile]) -> None:
    for file in files:
        await engine.definitions.submit(file.data, name=str(file.path), default_id=file.default_id)
