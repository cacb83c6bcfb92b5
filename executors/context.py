"""`Context`: all that a skill knows of its flow, and all that it can do to it."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from phaseline.bridge.limits import Limits
from phaseline.bridge.outcomes import Assignment, Reads
from phaseline.bridge.values import Json, checked, copied
from phaseline.vfs.blobs import Blobs
from phaseline.vfs.files import Files
from phaseline.vfs.manifest import Changes, Tree
from phaseline.vfs.workspace import Workspace

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


class Host(Protocol):
    """An attempt's line to its flow. It may be used from any thread."""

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


class Context:
    """What a skill is called with. Values are the skill's own copies: changing one changes nothing in the flow."""

    def __init__(self, assignment: Assignment, host: Host) -> None:
        self._assignment = assignment
        self._host = host
        self._opened_workspace: Workspace | None = None
        self._opened_variables: Variables | None = None

    @property
    def flow_id(self) -> str:
        return self._assignment.flow_id

    @property
    def phase_id(self) -> str | None:
        """None in a definition without phases."""
        return self._assignment.phase_id

    @property
    def activity_id(self) -> str:
        return self._assignment.activity_id

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._assignment.attempt

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this execution; another for each item, visit and rollback."""
        return self._assignment.idempotency_key

    @cached_property
    def input(self) -> Any:
        return copied(self._assignment.input)

    @cached_property
    def params(self) -> dict[str, Any]:
        return dict(copied(self._assignment.params))

    @cached_property
    def item(self) -> Any:
        return copied(self._assignment.item)

    @property
    def index(self) -> int | None:
        return self._assignment.index

    @property
    def feedback(self) -> list[str]:
        """The comments of the rollbacks that made this activity run again, oldest first."""
        return list(self._assignment.feedback)

    @property
    def vars(self) -> Mapping[str, Any]:
        if self._opened_variables is None:
            self._opened_variables = Variables(self._host.variables())
        return self._opened_variables

    @property
    def cancelled(self) -> bool:
        """True once this attempt no longer counts. A plain `def` skill should then return."""
        return self._host.cancelled

    @property
    def deadline(self) -> datetime | None:
        """When this attempt times out, if it has a timeout."""
        deadline_ms = self._assignment.deadline_ms
        return None if deadline_ms is None else datetime.fromtimestamp(deadline_ms / 1000, UTC)

    @cached_property
    def vfs(self) -> Files:
        return Files(self._workspace())

    @cached_property
    def fs(self) -> "AbstractFileSystem":
        """The same files as `vfs`, as an fsspec file system."""
        from phaseline.vfs.filesystem import WorkspaceFileSystem

        return WorkspaceFileSystem(self._workspace())

    def progress(self, message: str, /, **data: object) -> None:
        """Tell whoever is watching now. It is not stored."""
        limits = self._host.limits
        self._host.progress(checked(str(message), "the message", limits), checked(data, "the data", limits))

    def say(self, text: str) -> None:
        """Store a message to the user."""
        self._host.say(checked(str(text), "the text", self._host.limits))

    def _workspace(self) -> Workspace:
        if self._opened_workspace is None:
            host = self._host
            self._opened_workspace = Workspace(
                host.snapshot(), host.blobs, self._assignment.home, host.limits.max_file_bytes
            )
        return self._opened_workspace

    def _effects(self) -> tuple[Changes, Reads | None]:
        """What the attempt has changed and read so far."""
        workspace, variables = self._opened_workspace, self._opened_variables
        if workspace is None and variables is None:
            return {}, None
        changes = workspace.changes() if workspace else {}
        return changes, Reads(
            files=dict(workspace.files_read) if workspace else {},
            listings=dict(workspace.folders_listed) if workspace else {},
            vars=[] if variables is None else list(variables.names_read),
            all_vars=variables is not None and variables.was_listed,
        )
