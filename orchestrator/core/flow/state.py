"""A flow as folded from its events. Only `evolve` changes it.

- Files and variables keep their whole history, so a snapshot or a restore point is just a `seq`.
- The branch is the visits that no rollback has undone, oldest first.
- Every execution of the current visit that has not settled is in exactly one of `queues`, that of its stage.
  So the next move is found without a search, and a step costs the same in a flow of any size.
"""

import hashlib
from bisect import bisect_right
from typing import TYPE_CHECKING, Literal, TypeAlias, cast

from msgspec import UNSET, Struct, UnsetType, field

from phaseline.bridge.outcomes import Failure, Reads, Step
from phaseline.bridge.values import Json
from phaseline.orchestrator.core.flow.events import Answer, Detour, Ending, Error, FlowStopping, Question, Status
from phaseline.orchestrator.core.flow.scratch import Scratch
from phaseline.orchestrator.core.plan import Plan
from phaseline.vfs.manifest import Changes, Manifest, Snapshot
from phaseline.vfs.versions import Versions

Stage: TypeAlias = Literal[
    "ready",  # to start an attempt, or to ask its person
    "running",
    "faulted",  # its attempt failed, and what follows is not decided yet
    "backoff",
    "parked",  # until its service can take it
    "asking",
    "answered",  # its request closed, and what follows is not decided yet
    "completed",
    "skipped",
    "failed",
    "cancelled",
]
OPEN_STAGES: tuple[Stage, ...] = ("ready", "running", "faulted", "backoff", "parked", "asking", "answered")
SETTLED_STAGES: tuple[Stage, ...] = ("completed", "skipped")


class Variable(Struct, frozen=True, omit_defaults=True):
    value: Json
    activity_id: str | None = None


class FailedAttempt(Struct, frozen=True):
    attempt: int
    cause: str
    failure: Failure


class Execution(Struct, omit_defaults=True):
    activity_id: str
    index: int | None = None
    stage: Stage = "ready"
    snapshot_seq: int = 0
    """0 if it failed or was skipped before it opened."""
    input: Json | UnsetType = UNSET
    attempt: int = 0
    attempt_id: int = 0
    runner: str = ""
    endpoint: str | None = None
    """Where its attempt was accepted."""
    scratch: Scratch | None = None
    said: int = 0
    steps: dict[str, Step] = {}
    answers: dict[str, Json] = {}
    permitted: bool = False
    """A person has said that its next attempt may run, though it is `ONCE` and has started before."""
    fell_back: bool = False
    waiting_for: str | None = None
    retries_used: int = 0
    losses_in_a_row: int = 0
    failures: list[FailedAttempt] = []
    request_id: str | None = None
    error: Error | None = None
    result: Json = None
    files: Changes = {}
    reads: Reads | None = None
    skill_version: str | None = None

    @property
    def key(self) -> str:
        return execution_key(self.activity_id, self.index)


def execution_key(activity_id: str, index: int | None) -> str:
    return activity_id if index is None else f"{activity_id}/{index}"


class Visit(Struct, omit_defaults=True):
    """One entry into a phase, or the passing over of one."""

    phase_id: str
    start_seq: int
    """Identifies the visit, and is the point that a rollback to it restores."""
    started_ms: int
    entry: int = 0
    """Which entry into its phase it is on the branch. The visit that a rollback makes has that of the one undone."""
    stage: Literal["active", "finished", "held", "cleared", "left", "skipped"] = "active"
    executions: dict[str, Execution] = {}
    blockers: dict[str, int] = {}
    """For each activity that cannot open yet, how many others it still waits for."""
    unsettled: int = 0
    request_id: str | None = None
    """The escalation that holds back the phase's move to an earlier one."""


class Request(Struct, omit_defaults=True):
    question: Question
    phase_id: str
    activity_id: str | None
    index: int | None
    opened_ms: int
    status: Literal["open", "answered", "expired", "withdrawn"] = "open"
    answer: Answer | None = None
    by: str | None = None
    closed_seq: int = 0


class Superseded(Struct, omit_defaults=True):
    """An attempt that stopped counting before it reported."""

    phase_id: str
    activity_id: str
    index: int | None
    attempt: int
    reported_seq: int = 0


class Effect(Struct):
    """What is known of the `ONCE` work at one place in a flow. No rollback undoes this."""

    starts: int = 0
    completed: bool = False
    result: Json = None


class Flow(Struct, dict=True):
    id: str
    seq: int = 0
    definition_id: str = ""
    version: int = 0
    digest: str = ""
    salt: str = ""
    input: dict[str, Json] = {}
    created_ms: int = 0
    updated_ms: int = 0

    held: bool = False
    stopping: FlowStopping | None = None
    detour: Detour | None = None
    ending: Ending | None = None
    purged: bool = False
    output: Json = None
    error: Error | None = None

    variables: Versions[Variable] = field(default_factory=Versions)
    files: Manifest = field(default_factory=Manifest)
    rollback_seqs: list[int] = []

    branch: list[Visit] = []
    current: int = -1
    """The place in `branch` of the latest visit that was entered."""
    latest: dict[str, int] = {}
    """The place in `branch` of each phase's latest visit."""
    undone: dict[str, None] = {}
    """The phases that were rolled back and not reached since."""
    visits: dict[str, int] = {}
    visit_limits: dict[str, int] = {}
    comments: list[str] = []
    feedback: dict[str, list[str]] = {}
    rejected: dict[str, None] = {}
    """The HUMAN activities whose latest result was a rejection."""
    effects: dict[str, Effect] = {}

    unblocked: dict[str, None] = {}
    """The activities that wait for nothing and have not opened."""
    queues: dict[Stage, dict[str, None]] = field(default_factory=lambda: {stage: {} for stage in OPEN_STAGES})
    timers: dict[str, int] = {}
    attempts: dict[int, str] = {}
    """The execution of each attempt that counts."""
    superseded: dict[int, Superseded] = {}
    requests: dict[str, Request] = {}
    open_requests: dict[str, None] = {}

    if TYPE_CHECKING:
        plan: Plan = cast(Plan, None)  # Not a field at run time: a snapshot holds only the plan's digest.

    @property
    def visit(self) -> Visit:
        return self.branch[self.current]

    @property
    def has_visit(self) -> bool:
        return self.current >= 0

    @property
    def status(self) -> Status:
        if self.ending:
            return self.ending
        return "paused" if self.held or self.needs_person else "running"

    @property
    def needs_person(self) -> bool:
        """Whether nothing will move until a person acts."""
        if not (self.open_requests or (self.has_visit and self.visit.stage == "held")):
            return False
        if self.stopping or self.detour or self.unblocked:
            return False
        return not any(keys for stage, keys in self.queues.items() if stage != "asking")

    def last_start(self, phase_id: str) -> int | None:
        """The place in `branch` where a phase was last entered."""
        places = range(self.latest.get(phase_id, -1), -1, -1)
        entered = (place for place in places if self.branch[place].stage != "skipped")
        return next((place for place in entered if self.branch[place].phase_id == phase_id), None)

    def first(self, stage: Stage) -> Execution | None:
        for key in self.queues[stage]:
            return self.visit.executions[key]
        return None

    def request_of(self, execution: Execution) -> Request:
        """The latest request of an execution that has asked."""
        return self.requests[execution.request_id or ""]

    def execution_of(self, attempt_id: int) -> Execution | None:
        """The execution of an attempt, if that attempt counts."""
        key = self.attempts.get(attempt_id)
        return None if key is None else self.visit.executions[key]

    def is_queued(self, execution: Execution) -> bool:
        """Whether its attempt is in a queue, with no worker known to have it."""
        is_task = self.plan.activity[execution.activity_id].policy.executor == "queue" and not execution.fell_back
        return is_task and execution.stage == "running" and execution.endpoint is None

    def place_of(self, execution: Execution) -> str:
        """What an execution has in common with those that it replaces after a rollback."""
        return f"{self.visit.entry}/{execution.key}"

    def open_executions(self) -> list[Execution]:
        return [self.visit.executions[key] for keys in self.queues.values() for key in keys]

    def tree(self, seq: int | None = None) -> Snapshot:
        """The files at `seq`, by default now, with those before the latest rollback by then under `/previous/`."""
        seq = self.seq if seq is None else seq
        rollbacks = bisect_right(self.rollback_seqs, seq)
        return Snapshot(self.files, seq, self.rollback_seqs[rollbacks - 1] - 1 if rollbacks else 0)

    def derive(self, *parts: object) -> str:
        """Hex digits that only this flow has for these parts, and that nobody can guess."""
        return hashlib.sha256(repr((self.salt, parts)).encode()).hexdigest()
