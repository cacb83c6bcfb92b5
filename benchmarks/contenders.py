"""The rows of the comparison, and how to run each."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # deploy/ is no part of the installed package.

from deploy.local.cache import Missing, conda_program, kafka_command, npm_program

_LOOPBACK_ONLY = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@dataclass(frozen=True)
class Contender:
    name: str
    driver: str
    variant: str
    flows: int
    """Enough for some seconds of work."""
    programs: Callable[[], dict[str, str]] = dict
    """Fetches what it needs, and gives the variables that say where that is. Raises `Missing`."""
    wrapper: tuple[str, ...] = ()

    @property
    def is_ours(self) -> bool:
        return self.driver == "phaseline_w9.py"

    @property
    def has_broker(self) -> bool:
        """Then the cold start, disk and syncs would mostly be the broker's."""
        return self.programs is _kafka

    def obstacle(self) -> str | None:
        try:
            self.programs()
        except Missing as missing:
            return f"it needs {missing}"
        return None

    def run(self, flows: int, latency_flows: int, tracer: tuple[str, ...] = ()) -> dict[str, float]:
        command = [*tracer, *self.wrapper, sys.executable, str(Path(__file__).with_name(self.driver))]
        command += ["--variant", self.variant, "--flows", str(flows), "--latency-flows", str(latency_flows)]
        return dict(json.loads(subprocess.check_output(command, env=os.environ | self.programs())))

    def syncs(self, flows: int) -> int:
        """The syncs of a run with so many flows, one at a time."""
        with tempfile.NamedTemporaryFile("r") as counts:
            tracer = ("strace", "-f", "--seccomp-bpf", "-c", "-e", "trace=fsync,fdatasync", "-o", counts.name)
            self.run(0, flows, tracer)
            return sum(int(line.split()[3]) for line in counts if line.rstrip().endswith("sync"))


def _restate() -> dict[str, str]:
    if subprocess.run([*_LOOPBACK_ONLY, "true"], capture_output=True, check=False).returncode:
        raise Missing("`unshare -rn` and `ip`, for a network namespace with nothing but loopback")
    return {"RESTATE_BIN": npm_program("restate-server", "@restatedev/restate-server-linux-x64", "1.8.1")}


def _postgres() -> dict[str, str]:
    return {"POSTGRES_BIN_DIR": str(Path(conda_program("postgres", "postgresql")).parent)}


def _temporal() -> dict[str, str]:
    return {"TEMPORAL_BIN": conda_program("temporal", "temporalio-cli=1.7.0")}


def _kafka() -> dict[str, str]:
    kafka_command()
    return {}


LANGGRAPH = Contender("LangGraph, SQLite", "langgraph_w9.py", "default", 200)
RESTATE = Contender("Restate", "restate_w9.py", "default", 800, _restate, _LOOPBACK_ONLY)
CONTENDERS = [
    Contender("Phaseline", "phaseline_w9.py", "default", 4000),
    Contender("Phaseline, with files", "phaseline_w9.py", "files", 3000),
    Contender("Phaseline server, WebSocket service", "phaseline_w9.py", "ws", 1200),
    Contender("Phaseline server, HTTP service", "phaseline_w9.py", "http", 800),
    RESTATE,
    LANGGRAPH,
    Contender("Phaseline on Kafka", "phaseline_w9.py", "kafka", 2000, _kafka),
    Contender("Phaseline on Kafka, with a worker", "phaseline_w9.py", "worker", 1000, _kafka),
    Contender("Agent Framework (never syncs)", "agent_framework_w9.py", "default", 200),
    Contender("DBOS, Postgres", "dbos_w9.py", "default", 200, _postgres),
    Contender("Temporal's development server", "temporal_w9.py", "default", 64, _temporal),
]
