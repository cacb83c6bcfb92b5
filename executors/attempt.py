"""The working state of one attempt, behind its `Context`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Protocol

from phaseline.bridge.limits import Limits
from phaseline.bridge.outcomes import Ask, Assignment, Call, Failure, Reads, Step, Success, Topic, merged_reads
from phaseline.bridge.values import Json, copied
from phaseline.vfs.blobs import Blobs
from phaseline.vfs.manifest import Changes, Tree
from phaseline.vfs.workspace import Workspace


class Host(Protocol):
    """An attempt's line to its flow. It may be used from any thread and any event loop."""

    @property
    def blobs(self) -> Blobs: ...

    @property
    def limits(self) -> Limits: ...

    @property
    def cancelled(self) -> bool: ...

    def snapshot(self) -> Tree: ...

    def variables(self) -> Mapping[str, Json]: ...

    def progress(self, message: str, data: dict[str, Json]) -> None: ...

    def say(self, text: str) -> None: ...

    async def record_step(self, name: str, step: Step) -> None:
        """Returns once the record is durable. Raises `CancelledError` if the attempt no longer counts."""

    async def call(self, call: Call) -> Success | Failure: ...

    async def consult(self, topic: Topic) -> Json:
        """For an agent: its declarative tool sets as they are now, or whether the budget is spent."""


class Variables(Mapping[str, Any]):
    """The flow's variables as of an execution's start. Each read is recorded, and gives a copy."""

    def __init__(self, values: Mapping[str, Json]) -> None:
        self._values = values
        self.names_read: dict[str, None] = {}
        self.was_listed = False

    def __getitem__(self, name: str) -> Any:
        if isinstance(name, str):
            self.names_read[name] = None
        return copied(self._values[name])

    def __iter__(self) -> Iterator[str]:
        self.was_listed = True
        return iter(self._values)

    def __len__(self) -> int:
        self.was_listed = True
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))


class Attempt:
    """Files and variables are opened on first use, so a skill that needs neither pays for neither."""

    def __init__(self, assignment: Assignment, host: Host) -> None:
        self.assignment = assignment
        self.host = host
        self.question: Ask | None = None
        """What the skill has asked and has no answer to. Once set, it is the attempt's outcome."""
        self.degraded = False
        self.reads_elsewhere: list[Reads] = []
        """Those of replayed steps and of callees."""
        self._has_workspace = self._has_variables = False

    @cached_property
    def workspace(self) -> Workspace:
        host = self.host
        workspace = Workspace(host.snapshot(), host.blobs, self.assignment.home, host.limits.max_file_bytes)
        self._has_workspace = True
        return workspace

    @cached_property
    def variables(self) -> Variables:
        variables = Variables(self.host.variables())
        self._has_variables = True
        return variables

    @cached_property
    def uses(self) -> Counter[tuple[str, str]]:
        """How often each step's name and each question has come up."""
        return Counter()

    def changes(self) -> Changes:
        return self.workspace.changes() if self._has_workspace else {}

    def reads(self) -> Reads | None:
        parts = list(self.reads_elsewhere)
        if self._has_workspace:
            parts.append(Reads(dict(self.workspace.files_read), dict(self.workspace.folders_listed)))
        if self._has_variables:
            parts.append(Reads(vars=list(self.variables.names_read), all_vars=self.variables.was_listed))
        return merged_reads(*parts) if len(parts) > 1 else parts[0] if parts else None

    def take_on(self, done: Step | Success) -> Json:
        """Make work that was done elsewhere part of this attempt, and give its result."""
        if done.files:
            self.workspace.adopt(done.files)
        if done.reads:
            self.reads_elsewhere.append(done.reads)
        return copied(done.result)
