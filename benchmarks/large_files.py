"""How fast a large file moves into and out of a flow, beside a copy by fsspec that takes its SHA-256."""

import hashlib
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fsspec
import uvloop

from phaseline import Context, Orchestrator, skill

MIB = 1024 * 1024
SIZE_MIB, RUNS = 1024, 3
DEFINITION = {"definitionId": "move", "activities": [{"activityId": "keep"}]}
BASELINES = {"Upload": "In", "A skill's write": "In", "Download": "Out"}


@skill
def keep(ctx: Context) -> None:
    if "source" in ctx.input:
        with Path(ctx.input["source"]).open("rb") as source, ctx.fs.open("/kept", "wb") as target:
            shutil.copyfileobj(source, target, MIB)


def copy_and_hash(source: Path, target: Path, *, durably: bool) -> None:
    digest = hashlib.sha256()
    with fsspec.open(str(source), "rb") as reading, fsspec.open(str(target), "wb") as writing:
        while chunk := reading.read(MIB):
            digest.update(chunk)
            writing.write(chunk)
        if durably:
            writing.flush()
            os.fsync(writing.fileno())


async def speeds(folder: Path) -> dict[str, float]:
    found: dict[str, float] = {}
    source = folder / "source"

    @contextmanager
    def timing(name: str) -> Iterator[None]:
        with source.open("r+b") as stream:
            stream.write(os.urandom(16))  # Or the store would have it already.
        os.sync()
        started = time.perf_counter()
        yield
        found[name] = SIZE_MIB / (time.perf_counter() - started)

    with source.open("wb") as stream:
        stream.writelines([os.urandom(MIB)] * SIZE_MIB)
    async with Orchestrator(folder / "data", skills=[keep]) as engine:
        await engine.submit(DEFINITION)
        with timing("In"):
            copy_and_hash(source, folder / "in", durably=True)
        with timing("Upload"):
            await (await engine.start("move", files=[source])).result()
        with timing("A skill's write"):
            flow = await engine.start("move", {"source": str(source)})
            await flow.result()
        with timing("Out"):
            copy_and_hash(source, folder / "out", durably=False)
        with timing("Download"):
            await flow.download(folder / "download")
    return found


def main() -> None:
    runs = []
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(uvloop.run(speeds(Path(folder))))
    print("| | MiB/s | fsspec and SHA-256 | share |\n|---|---|---|---|")
    for name, baseline in BASELINES.items():
        ours, theirs = (statistics.median(run[each] for run in runs) for each in (name, baseline))
        print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.0%} |")


if __name__ == "__main__":
    main()
