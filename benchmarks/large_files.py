"""How fast a large file moves into and out of a flow, beside a copy by fsspec that takes its SHA-256."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fsspec
import uvloop

from phaseline import Context, Orchestrator, skill

MIB = 1024 * 1024
SIZE_MIB, RUNS = 512, 9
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
    source, copies = folder / "source", folder / "copies"
    copies.mkdir()

    @contextmanager
    def timing(name: str) -> Iterator[None]:
        with source.open("r+b") as stream:
            stream.write(os.urandom(16))  # Or the store would have it already.
        os.sync()
        started = time.perf_counter()
        yield
        found[name] = SIZE_MIB / (time.perf_counter() - started)
        shutil.rmtree(copies)  # So that each finds pages of memory that were in use a moment ago.
        copies.mkdir()

    with source.open("wb") as stream:
        stream.writelines([os.urandom(MIB)] * SIZE_MIB)
    async with Orchestrator(folder / "data", skills=[keep]) as engine:
        await engine.submit(DEFINITION)
        with timing("In"):
            copy_and_hash(source, copies / "in", durably=True)
        with timing("Upload"):
            await (await engine.start("move", files=[source])).result()
        with timing("A skill's write"):
            flow = await engine.start("move", {"source": str(source)})
            await flow.result()
        with timing("Out"):
            copy_and_hash(source, copies / "out", durably=False)
        with timing("Download"):
            await flow.download(copies)
    return found


def main() -> None:
    runs = []
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(uvloop.run(speeds(Path(folder))))
    print("| | MiB/s | fsspec and SHA-256 | share |\n|---|---|---|---|")
    for name, baseline in BASELINES.items():
        # A virtual machine's first touch of a page can cost more than the copy, and slow any run threefold.
        ours, theirs = (max(run[each] for run in runs) for each in (name, baseline))
        print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.0%} |")


if __name__ == "__main__":
    main()
