"""The servers' programs, each fetched once into a folder that git ignores."""

import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

_HERE = Path(__file__).parent
_CACHE = _HERE / ".cache"
_FETCH_WITHIN_S = 600


class Missing(Exception):
    """A program is not on this machine and cannot be fetched. The message completes "this needs ..."."""


def kafka_command() -> list[str]:
    """Java with the broker's jars. A class's name comes next."""
    java, pom = shutil.which("java"), _HERE / "pom.xml"
    if java is None:
        raise Missing("Java 17 or later, to run Kafka")
    jars = _fetched(
        f"kafka-{zlib.crc32(pom.read_bytes()):08x}",  # Another version gets another folder.
        "Kafka's jars",
        lambda folder: [
            *("mvn", "-q", "-B", "-f", str(pom), "dependency:copy-dependencies"),
            *(f"-DoutputDirectory={folder}", "-DincludeScope=runtime"),
        ],
    )
    return [java, "-Xmx512m", "-XX:+UseSerialGC", "-cp", str(jars / "*")]


def minio_program() -> str:
    return conda_program("minio", "minio-server")


def conda_program(name: str, package: str) -> str:
    if on_path := shutil.which(name):
        return on_path
    prefix = _fetched(
        name,
        f"{package}, unless `{name}` is on PATH",
        lambda folder: [
            *("micromamba", "create", "-q", "-y", "-p", str(folder)),
            *("--override-channels", "-c", "conda-forge", package),
        ],
    )
    return str(prefix / "bin" / name)


def npm_program(name: str, package: str, version: str) -> str:
    if on_path := shutil.which(name):
        return on_path
    prefix = _fetched(
        f"{name}-{version}",
        f"{package}, unless `{name}` is on PATH",
        lambda folder: [
            "npm",
            "install",
            "--silent",
            "--ignore-scripts",
            "--prefix",
            str(folder),
            f"{package}@{version}",
        ],
    )
    return str(prefix / "node_modules" / package / "bin" / name)


def _fetched(name: str, what: str, command_for: Callable[[Path], list[str]]) -> Path:
    """The folder appears whole or not at all, so a download that was cut off is done again."""
    _CACHE.mkdir(exist_ok=True)
    with FileLock(_CACHE / f"{name}.lock"):
        if not (_CACHE / name).is_dir():
            with TemporaryDirectory(dir=_CACHE) as scratch:
                _fetch(command_for(Path(scratch, name)), what)
                Path(scratch, name).rename(_CACHE / name)
    return _CACHE / name


def _fetch(command: list[str], what: str) -> None:
    if shutil.which(command[0]) is None:
        raise Missing(f"`{command[0]}`, to fetch {what}")
    print(f"Running {command[0]} once, into {_CACHE}", file=sys.stderr)
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_FETCH_WITHIN_S)
    if done.returncode:
        raise Missing(f"`{command[0]}` to fetch {what}, but it failed:\n{(done.stdout + done.stderr)[-2000:]}")
