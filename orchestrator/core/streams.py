"""What the journal and the commit loop know of a stream, whatever its kind.

A stream's events have `seq` 1, 2, 3 ... Stored events are named by their tag, never by their class, and a field
that is left out has its default. So a released tag, field or default never changes.
"""

from typing import Any, Protocol, TypeVar

from msgspec import Struct


class Record(Struct, frozen=True, omit_defaults=True, rename="camel", gc=False):
    """Anything that is stored in the journal. JSON has no cycles, so the garbage collector need not look at it."""


class Summary(Record, frozen=True):
    """What must be known of a stream without loading it. A commit carries it when it has changed."""

    status: str = ""
    phase_id: str = ""
    runners: list[str] = []
    """The processes that have its work in hand. An empty name stands for whichever looks after the stream."""
    due_ms: int | None = None
    """When its earliest timer fires."""
    stuck: str | None = None
    """Why some of its work is being retried, or waits for a service."""


class Tick(Struct, frozen=True):
    """The command that fires a stream's due timers."""


State = TypeVar("State")


class Kind(Protocol[State]):
    """A kind of stream."""

    namespace: str
    """What stands before the slash in its streams' ids. A flow's stream is its bare id, which has no slash."""

    snapshot_format: int
    """Raised whenever the state's shape or meaning changes. Snapshots of any other format are passed over."""

    def blank(self, stream_id: str) -> State:
        """The state before any event."""

    def decide(self, state: State, command: Any, now_ms: int) -> list[Any]:
        """The events that follow from a command, already applied to `state`. A refusal leaves `state` untouched."""

    def evolve(self, state: State, event: Any, time_ms: int) -> None: ...

    def summarize(self, state: State) -> Summary: ...

    def thaw(self, snapshot: bytes) -> State:
        """A state from its JSON."""
