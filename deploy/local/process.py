"""A server's process, which can be killed, frozen and started again with the same port and data."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

HOST = "127.0.0.1"
_READY_WITHIN_S = 90


class DidNotStart(Exception):
    """The message ends with the process's log."""


def free_port() -> int:
    """It is left in TIME_WAIT, so that for a minute a server can bind it by number but nobody is given it by chance."""
    with socket.create_server((HOST, 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])


class Process:
    """It runs in `folder`, and is ready once its output holds `ready_text`. Leaving a `with` block kills it."""

    def __init__(
        self, folder: Path, command: Sequence[str], ready_text: str = "", environment: Mapping[str, str] | None = None
    ) -> None:
        self.folder = folder.resolve()
        self._command = command
        self._ready_text = ready_text
        self._environment = environment or {}
        self._log_path = self.folder / "output.log"
        self._log_start = 0
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *exception: object) -> None:
        self.kill()

    @property
    def log(self) -> str:
        """Its output since it last started."""
        return self._log_path.read_bytes()[self._log_start :].decode(errors="replace")

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> Self:
        """Returns once it is ready."""
        self.launch()
        self.wait_until_ready()
        return self

    def launch(self) -> None:
        """Start it, unless it runs, and do not wait."""
        if self.is_running:
            return
        # Settings meant for the user's own servers must not reach this one.
        theirs = ("PHASELINE_", "MINIO_", "AWS_")
        inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(theirs)}
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._log_path.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                self._command,
                cwd=self.folder,
                env={**inherited, **self._environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _READY_WITHIN_S
        while not self._is_ready():
            if not self.is_running or time.monotonic() > deadline:
                raise DidNotStart(f"{self.folder.name} did not start:\n{self.log[-4000:]}")
            time.sleep(0.05)

    def kill(self) -> None:
        """`kill -9`."""
        if self._process:
            self._process.kill()
            self._process.wait()

    def restart(self) -> Self:
        self.kill()
        return self.start()

    def freeze(self) -> None:
        """Returns once all its threads have stopped."""
        os.waitid(os.P_PID, self._signal(signal.SIGSTOP), os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> int:
        """Gives the process's id."""
        if not (self._process and self.is_running):
            raise ProcessLookupError(f"{self.folder.name} is not running")
        self._process.send_signal(number)
        return self._process.pid

    def _is_ready(self) -> bool:
        return self._ready_text in self.log
