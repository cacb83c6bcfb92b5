"""What the runtime needs of a journal."""

from asyncio import Future
from collections.abc import Callable, Sequence
from typing import Protocol

from phaseline.orchestrator.journal.commits import Commit
from phaseline.orchestrator.journal.store import Store
from phaseline.orchestrator.journal.writer import Snapshot


class Stale(Exception):
    """The commit does not extend its stream's last one, and was not appended."""


class Journal(Protocol):
    store: Store
    """Reads. It shows a commit only once that is durable."""

    position: int
    """The position in `store` of the newest commit that listeners have heard of."""

    def append(self, commit: Commit) -> Future[None]:
        """Done when the commit is durable. Fails with `Stale`, or with `Unavailable` if the outcome is unknown."""

    def keep(self, snapshot: Snapshot) -> None:
        """Store a snapshot when convenient. Snapshots only save time, so losing one is harmless."""

    def listen(self, listener: Callable[[Sequence[Commit]], None]) -> None:
        """Have `listener` called with commits as they become durable."""

    async def aclose(self) -> None: ...
