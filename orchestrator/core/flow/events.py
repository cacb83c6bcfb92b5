"""The events of a flow. This module is the stored format: see `streams` for what may never change."""

from typing import Literal, TypeAlias

from msgspec import UNSET, UnsetType

from phaseline.bridge.outcomes import Failure, Outcome, Reads, Step
from phaseline.bridge.values import Json
from phaseline.orchestrator.core.streams import Record
from phaseline.vfs.manifest import Changes

Status: TypeAlias = Literal["running", "paused", "completed", "failed", "cancelled"]
Ending: TypeAlias = Literal["completed", "failed", "cancelled"]
Cause: TypeAlias = Literal[
    "error",  # the skill said so
    "conflict",  # its files collided with another's
    "refused",  # its service turned it down without starting it
    "unavailable",  # its service could not be reached for too long
    "timeout",
    "broken",  # its service fell silent, or answered nonsense
    "lost",  # the process that ran or awaited it died
]
UNCERTAIN: tuple[Cause, ...] = ("timeout", "broken", "lost")
"""After these, nobody knows whether the skill did its work, or is still doing it."""


class Error(Record, frozen=True):
    message: str
    activity_id: str | None = None
    traceback: str | None = None


class Usage(Record, frozen=True):
    tokens: int = 0
    cost: float = 0.0


class Detour(Record, frozen=True):
    """A way back to an earlier phase."""

    to_phase_id: str
    feedback: str | None = None


class Question(Record, frozen=True):
    """What a request asks."""

    request_id: str
    kind: Literal["confirm", "choice", "form", "question", "escalation"]
    prompt: str
    decisions: list[str]
    schema: Json = None
    data: Json = None
    due_ms: int | None = None
    detour: Detour | None = None
    """Set on the escalation that `maxVisits` opens: the move that it holds back."""
    key: str | None = None
    """Set on a skill's own question: how its next attempt finds the answer."""
    service: str | None = None
    """Set on an escalation of work that a service runs."""


class Answer(Record, frozen=True):
    decision: str
    value: Json = None
    comment: str | None = None
    rollback_to: str | None = None
    files: Changes = {}


class Event(Record, frozen=True, kw_only=True):
    flow_status: Status = "running"
    """The flow's status just after this event, so that a subscriber needs no state."""


class FlowPlanned(Event, frozen=True, tag="flow_planned"):
    definition_id: str
    version: int
    digest: str
    salt: str
    """A secret from which the flow's keys, request ids and jitter derive. The API never shows it."""
    input: dict[str, Json] = {}
    files: Changes = {}


class FlowStarted(Event, frozen=True, tag="flow_started"):
    pass


class FlowHeld(Event, frozen=True, tag="flow_held"):
    pass


class FlowResumed(Event, frozen=True, tag="flow_resumed"):
    pass


class FlowRetried(Event, frozen=True, tag="flow_retried"):
    pass


class FlowStopping(Event, frozen=True, tag="flow_stopping"):
    """The flow will end like this once what is in flight has drained."""

    status: Ending
    output: Json = None
    error: Error | None = None


class FlowEnded(Event, frozen=True, tag="flow_ended"):
    status: Ending
    output: Json = None
    error: Error | None = None


class FlowPurged(Event, frozen=True, tag="flow_purged"):
    """Everything stored of the flow is deleted, this event included, and its id is never used again."""


class RollbackBegan(Event, frozen=True, tag="rollback_began"):
    """The flow will go back once what is in flight has drained."""

    detour: Detour


class PhaseRolledBack(Event, frozen=True, tag="phase_rolled_back"):
    from_phase_id: str
    to_phase_id: str
    feedback: str | None = None


class PhaseStarted(Event, frozen=True, tag="phase_started"):
    phase_id: str


class PhaseSkipped(Event, frozen=True, tag="phase_skipped"):
    phase_id: str


class PhasePaused(Event, frozen=True, tag="phase_paused"):
    phase_id: str
    reason: Literal["gate", "manual_advance", "escalation", "operator"]
    request_id: str | None = None
    """A request that the same commit opens."""


class PhaseFinished(Event, frozen=True, tag="phase_finished"):
    phase_id: str
    duration_ms: int
    files: list[str] = []
    usage: Usage = Usage()


class AdvanceGranted(Event, frozen=True, tag="advance_granted"):
    pass


class VisitsGranted(Event, frozen=True, tag="visits_granted"):
    limits: dict[str, int]
    """The new number of visits allowed, by phase."""


class PhaseAdvanced(Event, frozen=True, tag="phase_advanced"):
    from_phase_id: str
    to_phase_id: str


class StepEvent(Event, frozen=True, kw_only=True):
    """An event about an execution of the current visit."""

    activity_id: str
    phase_id: str = ""
    index: int | None = None
    attempt: int = 0


class ExecutionOpened(StepEvent, frozen=True, tag="execution_opened"):
    """Its `seq` is the execution's snapshot of files and variables."""

    input: Json | UnsetType = UNSET
    """Only what expressions computed; any other input is read from the snapshot."""


class ExecutionReopened(StepEvent, frozen=True, tag="execution_reopened"):
    """A person has given it a fresh set of retries."""

    permitted: bool = False
    """They were told that it has started before, and let it run again all the same."""


class ExecutionResumed(StepEvent, frozen=True, tag="execution_resumed"):
    """Its skill's question has an answer."""

    key: str
    answer: Json


class ExecutionParked(StepEvent, frozen=True, tag="execution_parked"):
    """Its service cannot take it now. If an attempt was on its way, that provably never began and is given back."""

    message: str
    due_ms: int | None = None
    """When it gives up on a service that is unavailable. None for one that is only busy."""


class ExecutionReleased(StepEvent, frozen=True, tag="execution_released"):
    pass


class FellBack(StepEvent, frozen=True, tag="fell_back"):
    """Its next attempt runs its local fallback skill."""

    error: Error


class AttemptStarted(StepEvent, frozen=True, tag="attempt_started"):
    """Its `seq` is the attempt's id, which fences everything that the attempt reports."""

    deadline_ms: int | None = None
    runner: str = ""
    """In a cluster, the process that runs it or sends it on."""


class AttemptAccepted(StepEvent, frozen=True, tag="attempt_accepted"):
    """A service or a worker has taken it on, so it outlives the process that sent it."""

    endpoint: str
    """A service's URL, or a worker's name."""
    runner: str | None = None
    """For a task from a queue, who has it in hand from now on."""
    deadline_ms: int | None = None
    """The timeout of a task from a queue starts now."""


class AttemptTouched(StepEvent, frozen=True, tag="attempt_touched"):
    """It wrote or read through the orchestrator. Nobody else sees the files yet."""

    files: Changes = {}
    reads: Reads | None = None


class StepRecorded(StepEvent, frozen=True, tag="step_recorded"):
    name: str
    step: Step


class AttemptFailed(StepEvent, frozen=True, tag="attempt_failed"):
    failure: Failure
    cause: Cause = "error"


class RetryScheduled(StepEvent, frozen=True, tag="retry_scheduled"):
    due_ms: int
    error: Error
    counted: bool = True
    """False if it uses up none of the activity's retries."""


class BackoffElapsed(StepEvent, frozen=True, tag="backoff_elapsed"):
    pass


class ExecutionCompleted(StepEvent, frozen=True, tag="execution_completed"):
    """Publishes the result and the files together."""

    result: Json = None
    files: Changes = {}
    reads: Reads | None = None
    skill_version: str | None = None


class ExecutionFailed(StepEvent, frozen=True, tag="execution_failed"):
    error: Error


class ExecutionSkipped(StepEvent, frozen=True, tag="execution_skipped"):
    error: Error | None = None


class ExecutionCancelled(StepEvent, frozen=True, tag="execution_cancelled"):
    pass


class Said(StepEvent, frozen=True, tag="said"):
    text: str


class LateOutcome(StepEvent, frozen=True, tag="late_outcome"):
    """What a superseded attempt came to. It is kept for people to see, and changes nothing."""

    attempt_id: int
    outcome: Outcome


class RequestOpened(Event, frozen=True, tag="request_opened"):
    question: Question
    phase_id: str = ""
    activity_id: str | None = None
    """None when the phase itself asks."""
    index: int | None = None
    attempt: int = 0


class RequestClosed(Event, frozen=True, tag="request_closed"):
    request_id: str
    status: Literal["answered", "expired", "withdrawn"]
    answer: Answer | None = None
    by: str | None = None


FlowEvent: TypeAlias = (
    FlowPlanned
    | FlowStarted
    | FlowHeld
    | FlowResumed
    | FlowRetried
    | FlowStopping
    | FlowEnded
    | FlowPurged
    | RollbackBegan
    | PhaseRolledBack
    | PhaseStarted
    | PhaseSkipped
    | PhasePaused
    | PhaseFinished
    | AdvanceGranted
    | VisitsGranted
    | PhaseAdvanced
    | ExecutionOpened
    | ExecutionReopened
    | AttemptStarted
    | ExecutionResumed
    | ExecutionParked
    | ExecutionReleased
    | FellBack
    | AttemptAccepted
    | AttemptTouched
    | StepRecorded
    | AttemptFailed
    | RetryScheduled
    | BackoffElapsed
    | ExecutionCompleted
    | ExecutionFailed
    | ExecutionSkipped
    | ExecutionCancelled
    | Said
    | LateOutcome
    | RequestOpened
    | RequestClosed
)
