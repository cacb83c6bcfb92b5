"""Run workload w9 on Phaseline and its peers in turn, and print a Markdown table of the medians."""

import argparse
import shutil
import statistics
import sys
from pathlib import Path

from chart import draw
from contenders import CONTENDERS, LANGGRAPH, RESTATE, Contender

LATENCY_FLOWS = 50
SYNC_FLOWS = 20

Figures = dict[str, float]


def chosen(names: list[str]) -> list[Contender]:
    able = []
    for each in CONTENDERS:
        if each is LANGGRAPH or not names or any(name in each.name for name in names):
            if obstacle := each.obstacle():
                print(f"Leaving out {each.name}: {obstacle}", file=sys.stderr)
            else:
                able.append(each)
    return able


def medians(contenders: list[Contender], rounds: int) -> dict[Contender, Figures]:
    """Rounds interleave the contenders, so that a noisy minute hits them all."""
    reports: dict[Contender, list[Figures]] = {each: [] for each in contenders}
    for number in range(1, rounds + 1):
        for each in contenders:
            reports[each].append(report := each.run(each.flows, LATENCY_FLOWS))
            print(f"Round {number}: {each.name}, {report['steps_per_s']:,} steps/s", file=sys.stderr)
    wanted = ("steps_per_s", "p50_ms", "cold_start_s", "disk_bytes")
    return {
        each: {name: statistics.median(run[name] for run in runs) for name in wanted} for each, runs in reports.items()
    }


def costs(each: Contender, figures: Figures) -> list[str]:
    if each.has_broker:
        return ["-"] * 3
    disk = (figures["disk_bytes"] - each.run(0, 0)["disk_bytes"]) / (each.flows + LATENCY_FLOWS)
    syncs = f"{(each.syncs(SYNC_FLOWS) - each.syncs(0)) / SYNC_FLOWS:.0f}" if shutil.which("strace") else "-"
    return [f"{figures['cold_start_s']:.2f} s", f"{disk / 1000:.1f} KB", syncs]


def print_table(results: dict[Contender, Figures]) -> None:
    print("| | steps/s | × LangGraph | × Restate | one flow, p50 | cold start | disk per flow | syncs per lone flow |")
    print("|---|---|---|---|---|---|---|---|")
    for each, figures in results.items():
        speed = figures["steps_per_s"]
        ratios = [
            f"{speed / results[peer]['steps_per_s']:.2f}" if peer in results else "-" for peer in (LANGGRAPH, RESTATE)
        ]
        cells = [each.name, f"{speed:,.0f}", *ratios, f"{figures['p50_ms']:.1f} ms", *costs(each, figures)]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", default=[], help="besides LangGraph, the rows whose name holds one of these"
    )
    parser.add_argument("--chart", type=Path, help="where to write the chart, such as chart.svg")
    options = parser.parse_args()
    measured = medians(chosen(options.only), options.rounds)
    results = dict(sorted(measured.items(), key=lambda row: -row[1]["steps_per_s"]))
    if options.chart:
        draw(results, options.chart)
    print_table(results)


if __name__ == "__main__":
    main()
