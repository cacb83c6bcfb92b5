"""How the time of a `forEach` grows with its items. Each item writes a small file."""

import asyncio
import statistics
import tempfile
import time

from phaseline import Context, Orchestrator, skill

SMALL, LARGE = 1_000, 10_000
RUNS = 3
DEFINITION = {"definitionId": "fan", "activities": [{"activityId": "note", "config": {"forEach": "items"}}]}


@skill
async def note(ctx: Context) -> int:
    await ctx.vfs.write("note.txt", f"item {ctx.item}")
    return int(ctx.item)


async def time_s(count: int) -> float:
    items = list(range(count))
    with tempfile.TemporaryDirectory() as directory:
        async with Orchestrator(directory, skills=[note]) as engine:
            await engine.submit(DEFINITION)
            started_s = time.perf_counter()
            flow = await engine.start("fan", {"items": items})
            result = await flow.result()
            elapsed_s = time.perf_counter() - started_s
            if result != items or len(await flow.files()) != count:
                raise RuntimeError(f"the flow of {count} items gave the wrong results or files")
    return elapsed_s


def main() -> None:
    # The sizes take turns, so that a change in the machine's load falls on both.
    runs = [{count: asyncio.run(time_s(count)) for count in (SMALL, LARGE)} for _ in range(RUNS)]
    medians_s = {count: statistics.median(run[count] for run in runs) for count in (SMALL, LARGE)}
    for count, median_s in medians_s.items():
        print(f"{count:>6,} items: {median_s:.2f} s (median of {RUNS})")
    print(f"ratio: {medians_s[LARGE] / medians_s[SMALL]:.1f}")


if __name__ == "__main__":
    main()
