"""Running skills as a service until a signal comes."""

import asyncio
import ssl
from pathlib import Path
from typing import TextIO

from phaseline.executors.service.server import CannotServe, serving_skills
from phaseline.executors.service.worker import open_worker
from phaseline.executors.skill import Skill
from phaseline.orchestrator.cli.exits import WrongUsage
from phaseline.orchestrator.cli.logs import log_to_stderr
from phaseline.orchestrator.cli.process import reserve_stdout, run_async
from phaseline.orchestrator.cli.project import skills_for
from phaseline.orchestrator.cli.service_settings import check_secret
from phaseline.orchestrator.cli.settings import Settings
from phaseline.orchestrator.core.errors import Invalid
from phaseline.orchestrator.runtime.blob_store import open_blob_store


def serve_skills(settings: Settings, port: int, tls_files: tuple[Path | None, Path | None]) -> None:
    stdout = reserve_stdout()
    log_to_stderr("%(asctime)s %(levelname)s %(message)s")
    if not settings.skills:
        raise WrongUsage("name the skills to run with --skills")
    if settings.secret is not None:
        try:
            check_secret(settings.secret)
        except ValueError as error:
            raise WrongUsage(f"PHASELINE_SECRET: {error}") from None
    try:
        run_async(_serve(skills_for([], settings.skills), settings, port, _tls(*tls_files), stdout))
    except CannotServe as error:
        raise Invalid(str(error).rstrip()) from None


async def _serve(
    skills: dict[str, Skill], settings: Settings, port: int, tls: ssl.SSLContext | None, stdout: TextIO
) -> None:
    store = open_blob_store(settings.vfs) if settings.vfs else None
    drain_s = settings.drain_timeout / 1000
    async with (
        open_worker(skills, settings.concurrency, store) as worker,
        serving_skills(worker, settings.host, port, secret=settings.secret, drain_s=drain_s, tls=tls) as url,
    ):
        print(f"Phaseline is running skills at {url}", file=stdout, flush=True)
        await asyncio.Event().wait()


def _tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key:
            raise WrongUsage("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise WrongUsage(
            f"cannot load a certificate and its key from {certificate} and {key or certificate}: {error}"
        ) from None
    return context
