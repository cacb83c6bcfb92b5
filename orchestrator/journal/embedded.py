"""The journal of embedded mode: one SQLite file, with group commit.

One transaction is in flight at a time, off the event loop. What arrives meanwhile shares the next one, and
its one sync. Nothing waits for company, so an idle journal adds no delay.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from phaseline.orchestrator.core.errors import Unavailable
from phaseline.orchestrator.journal.commits import Commit
from phaseline.orchestrator.journal.port import Stale
from phaseline.orchestrator.journal.store import Store
from phaseline.orchestrator.journal.writer import Snapshot, Writer

logger = logging.getLogger("phaseline")


class EmbeddedJournal:
    def __init__(self, path: Path) -> None:
        try:
            self._writer = Writer(path)
        except sqlite3.Error as error:
            raise Unavailable(f"the journal {path} cannot be opened: {error}") from error
        self.store = Store(path)
        self.position = self.store.last_position()
        self.outage: str | None = None
        self.failure: asyncio.Future[str] = asyncio.Future()
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="phaseline-journal")
        self._listeners: list[Callable[[Sequence[Commit]], None]] = []
        self._waiting: list[tuple[Commit, asyncio.Future[None]]] = []
        self._snapshots: list[Snapshot] = []
        self._flushing: asyncio.Task[None] | None = None

    def append(self, commit: Commit) -> asyncio.Future[None]:
        durable = self._loop.create_future()
        self._waiting.append((commit, durable))
        self._flush_soon()
        return durable

    def keep(self, snapshot: Snapshot) -> None:
        self._snapshots.append(snapshot)
        self._flush_soon()

    def listen(self, listener: Callable[[Sequence[Commit]], None]) -> None:
        self._listeners.append(listener)

    def on_outage(self, listener: Callable[[Unavailable], None]) -> None:
        """There is none: an append that fails says so at once."""

    async def catch_up(self, *, patiently: bool = False) -> None:
        """The store is the journal itself, and never behind."""

    def next_offsets(self) -> list[int]:
        return [self.store.last_position() + 1]

    def position_of(self, offsets: Sequence[int]) -> int:
        return offsets[0]

    async def aclose(self) -> None:
        while self._flushing:
            await asyncio.shield(self._flushing)
        self._thread.shutdown()
        self.store.close()
        self._writer.close()

    def _flush_soon(self) -> None:
        if self._flushing is None:
            self._flushing = self._loop.create_task(self._flush())

    async def _flush(self) -> None:
        batch, snapshots = self._waiting, self._snapshots
        self._waiting, self._snapshots = [], []
        try:
            commits = [commit for commit, _ in batch]
            positions = await self._loop.run_in_executor(self._thread, self._writer.write, commits, snapshots)
        except Exception as error:
            logger.error("the journal cannot be written: %s", error)
            for _, durable in batch:
                durable.set_exception(Unavailable(f"the journal cannot be written: {error}"))
        else:
            self._announce(batch, positions)
        self._flushing = None
        if self._waiting or self._snapshots:
            self._flush_soon()

    def _announce(self, batch: list[tuple[Commit, asyncio.Future[None]]], positions: list[int | None]) -> None:
        accepted = []
        for (commit, durable), position in zip(batch, positions, strict=True):
            if position is None:
                durable.set_exception(Stale())
            else:
                self.position = position
                accepted.append(commit)
                durable.set_result(None)
        for listener in self._listeners:
            listener(accepted)
