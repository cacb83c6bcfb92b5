"""Run workload w9 on Phaseline and on LangGraph in turn, and print a Markdown table of the medians."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

LATENCY_FLOWS = 50


@dataclass(frozen=True)
class Contender:
    name: str
    driver: str
    variant: str
    flows: int
    """Enough for some seconds of work."""
    has_broker: bool = False
    """Then the cold start, disk and syncs would mostly be the broker's, and are left out."""

    def run(self, flows: int, latency_flows: int, wrapper: tuple[str, ...] = ()) -> dict[str, float]:
        command = [*wrapper, sys.executable, str(Path(__file__).with_name(self.driver)), "--variant", self.variant]
        command += ["--flows", str(flows), "--latency-flows", str(latency_flows)]
        return dict(json.loads(subprocess.check_output(command)))

    def syncs(self, flows: int) -> int:
        """The syncs of a run with so many flows, one at a time."""
        with tempfile.NamedTemporaryFile("r") as counts:
            self.run(0, flows, ("strace", "-f", "-c", "-e", "trace=fsync,fdatasync", "-o", counts.name))
            return sum(int(line.split()[3]) for line in counts if line.rstrip().endswith("sync"))


CONTENDERS = [
    Contender("LangGraph, SQLite", "langgraph_w9.py", "default", 200),
    Contender("Phaseline", "phaseline_w9.py", "default", 4000),
    Contender("Phaseline, with files", "phaseline_w9.py", "files", 3000),
    Contender("Phaseline, with an HTTP service", "phaseline_w9.py", "service", 1000),
    Contender("Phaseline on Kafka", "phaseline_w9.py", "kafka", 2000, has_broker=True),
    Contender("Phaseline on Kafka, with a worker", "phaseline_w9.py", "worker", 1000, has_broker=True),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="besides LangGraph, only the rows whose name holds this")
    options = parser.parse_args()
    contenders = [CONTENDERS[0], *(each for each in CONTENDERS[1:] if options.only in each.name)]
    # Rounds interleave the contenders, so that a noisy minute hits them all.
    rounds = [{each: each.run(each.flows, LATENCY_FLOWS) for each in contenders} for _ in range(options.rounds)]

    def median(contender: Contender, figure: str) -> float:
        return statistics.median(reports[contender][figure] for reports in rounds)

    def costs(each: Contender) -> str:
        if each.has_broker:
            return "- | - | -"
        disk = (median(each, "disk_bytes") - each.run(0, 0)["disk_bytes"]) / (each.flows + LATENCY_FLOWS)
        syncs = f"{(each.syncs(20) - each.syncs(0)) / 20:.1f}" if shutil.which("strace") else "needs strace"
        return f"{median(each, 'cold_start_s'):.2f} s | {disk / 1000:.1f} KB | {syncs}"

    print("| | steps/s | times LangGraph | one flow, p50 | cold start | disk per flow | syncs per lone flow |")
    print("|---|---|---|---|---|---|---|")
    for each in contenders:
        speed = median(each, "steps_per_s")
        ratio = speed / median(contenders[0], "steps_per_s")
        print(f"| {each.name} | {speed:,.0f} | {ratio:.1f} | {median(each, 'p50_ms'):.1f} ms | {costs(each)} |")


if __name__ == "__main__":
    main()
