"""Whether costs grow with the length of a flow, or with the number of flows that are stored."""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import psutil
import uvloop
from phaseline_servers import TARGET, Servers, routed

from phaseline import Context, Orchestrator, skill

EARLY, WINDOW, STEPS_PER_VISIT = 100, 1000, 10
FEW_FLOWS, RUNS = 1000, 5
GATED = {"definitionId": "gated", "activities": [{"activityId": "sign", "type": "HUMAN"}]}


@skill
async def count(ctx: Context) -> dict[str, Any]:
    """Notes the time at the steps that it is asked to."""
    tally = ctx.input
    tally["step"] += 1
    if tally["step"] in tally["marks"]:
        tally["times"].append(time.monotonic())
    return dict(tally)


def loop_of(steps: int, **config: Any) -> dict[str, Any]:
    names = [f"step{number}" for number in range(STEPS_PER_VISIT)]
    chain = {"skillId": "count", "inputKey": "tally", "outputKey": "tally", **config}
    again = {"when": f"tally.step < {steps}", "to": "round"}
    return {
        "definitionId": "loop",
        "phases": [{"phaseId": "round", "activities": names, "next": [again], "maxVisits": steps}],
        "activities": [{"activityId": name, "config": chain} for name in names],
    }


async def times_at(engine: Orchestrator, marks: list[int], **config: Any) -> list[float]:
    await engine.submit(loop_of(marks[-1], **config))
    flow = await engine.start("loop", {"tally": {"step": 0, "marks": marks, "times": []}})
    return list((await flow.result())["times"])


async def step_ms(windows: list[int], *, remote: bool) -> list[float]:
    """In a new engine, the mean time of a step between each mark of one flow and the next."""
    with tempfile.TemporaryDirectory() as directory, Servers(__file__) as servers:
        services = {TARGET: servers.service("ws")} if remote else None
        async with Orchestrator(directory, skills=[count], services=services) as engine:
            times = await times_at(engine, windows, **routed("remote") if remote else {})
    return [1000 * (times[at + 1] - times[at]) / (windows[at + 1] - windows[at]) for at in range(len(windows) - 1)]


def long_flow(steps: int) -> None:
    print(f"| A step | at {EARLY} | at {steps:,} | ratio | mean of all |\n|---|---|---|---|---|")
    for name, remote in (("Local", False), ("Remote", True)):
        # The short flow comes straight after the long one's end, since a machine's speed drifts over minutes.
        mean, late = uvloop.run(step_ms([EARLY, steps - WINDOW, steps], remote=remote))
        (early,) = uvloop.run(step_ms([EARLY, EARLY + WINDOW], remote=remote))
        print(f"| {name} | {early:.2f} ms | {late:.2f} ms | {late / early:.2f} | {mean:.2f} ms |", flush=True)


async def fill(directory: str, flows: int) -> None:
    async def lane(numbers: Iterator[int]) -> None:
        for _ in numbers:
            await engine.start("gated")

    async with Orchestrator(directory) as engine:
        await engine.submit(GATED)
        numbers = iter(range(flows))
        await asyncio.gather(*(lane(numbers) for _ in range(256)))


async def median_ms(action: Callable[[], Awaitable[object]]) -> float:
    times = []
    for _ in range(21):
        started = time.perf_counter()
        await action()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


async def probe(directory: str) -> dict[str, float]:
    """In a process of its own."""
    async with Orchestrator(directory, skills=[count]) as engine:
        await anext(engine.flows())
        process = psutil.Process()
        figures = {"Start-up, ms of CPU": sum(process.cpu_times()[:2]) * 1000}
        figures["A page of the list, ms"] = await median_ms(lambda: anext(engine.flows(status="paused")))
        first, last = await times_at(engine, [EARLY, EARLY + WINDOW])
        figures["A step, ms"] = (last - first) * 1000 / WINDOW
        figures["Memory, MB"] = process.memory_info().rss / 1e6
    return figures


def many_flows(flows: int) -> None:
    with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
        uvloop.run(fill(few, FEW_FLOWS))
        uvloop.run(fill(many, flows))
        command = [sys.executable, __file__, "--probe"]
        runs = [[json.loads(subprocess.check_output([*command, each])) for each in (few, many)] for _ in range(RUNS)]
    print(f"| Paused flows stored | {FEW_FLOWS:,} | {flows:,} | ratio |\n|---|---|---|---|")
    for name in runs[0][0]:
        small, large = (statistics.median(run[side][name] for run in runs) for side in (0, 1))
        print(f"| {name} | {small:.3g} | {large:.3g} | {large / small:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000, help="steps of the long flow, and flows stored")
    parser.add_argument("--probe", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.probe:
        print(json.dumps(uvloop.run(probe(options.probe))))
        return
    if options.size < 3 * WINDOW:
        parser.error(f"--size must be at least {3 * WINDOW}")
    long_flow(options.size)
    print()
    many_flows(options.size)


if __name__ == "__main__":
    main()
