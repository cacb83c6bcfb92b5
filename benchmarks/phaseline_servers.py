"""What the Phaseline rows that span processes start."""

import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # deploy/ is no part of the installed package.

from deploy.local.kafka import Kafka
from deploy.local.process import HOST, Process, free_port

TARGET = "bench"
"""The name of the service or the queue."""


class Servers(ExitStack):
    """Leaving its `with` block kills them."""

    def __init__(self, skills_file: str) -> None:
        super().__init__()
        self._skills = str(Path(skills_file).resolve())
        self._folder = Path(self.enter_context(TemporaryDirectory(prefix="bench-servers-")))

    def service(self, scheme: str) -> str:
        """Its URL."""
        port = free_port()
        self._phaseline("executor", "--skills", self._skills, "--port", str(port))
        return f"{scheme}://{HOST}:{port}"

    def server(self, data_dir: Path, service_url: str) -> str:
        """Its URL."""
        port = free_port()
        self._phaseline(
            "serve", "--data-dir", str(data_dir), "--port", str(port), "--service", f"{TARGET}={service_url}"
        )
        return f"http://{HOST}:{port}"

    def cluster(self, *, with_worker: bool) -> dict[str, Any]:
        """The arguments that make an `Orchestrator` its node."""
        kafka, blobs = self.enter_context(Kafka(self._folder, optimize=True)), str(self._folder / "blobs")
        if with_worker:
            queue = ("--kafka", kafka.address, "--queue", TARGET, "--vfs", blobs)
            self._phaseline("executor", "--skills", self._skills, *queue)
        return {"kafka": kafka.address, "vfs": blobs}

    def _phaseline(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "phaseline", *arguments]
        self.enter_context(Process(self._folder / arguments[0], command, "Phaseline is "))


def routed(executor_type: str) -> dict[str, Any]:
    """The part of an activity's config that sends it to the service or the queue."""
    return {"agentConfig": {"executorType": executor_type, "targetService": TARGET}}
