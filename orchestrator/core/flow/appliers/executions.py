"""The events of executions, their attempts and their requests."""

from msgspec import UNSET
from msgspec.structs import replace

from phaseline.orchestrator.core.flow import events
from phaseline.orchestrator.core.flow.appliers import applies
from phaseline.orchestrator.core.flow.scratch import Scratch
from phaseline.orchestrator.core.flow.state import (
    SETTLED_STAGES,
    Effect,
    Execution,
    FailedAttempt,
    Flow,
    Request,
    Stage,
    Superseded,
    Variable,
    execution_key,
)
from phaseline.orchestrator.core.plan import Human


def _at(flow: Flow, event: events.StepEvent) -> Execution:
    return flow.visit.executions[execution_key(event.activity_id, event.index)]


def _move(flow: Flow, event: events.StepEvent, stage: Stage, due_ms: int | None = None) -> Execution:
    """Put the event's execution, which may be new, in a stage."""
    key, executions = execution_key(event.activity_id, event.index), flow.visit.executions
    if key not in executions:
        executions[key] = Execution(event.activity_id, event.index)
        flow.unblocked.pop(key, None)
    return _restage(flow, key, stage, due_ms)


def _restage(flow: Flow, key: str, stage: Stage, due_ms: int | None = None) -> Execution:
    execution = flow.visit.executions[key]
    if execution.stage in flow.queues:
        flow.queues[execution.stage].pop(key, None)
    flow.attempts.pop(execution.attempt_id, None)
    flow.timers.pop(key, None)
    execution.stage, execution.scratch, execution.endpoint, execution.waiting_for = stage, None, None, None
    if stage in flow.queues:
        flow.queues[stage][key] = None
    if due_ms is not None:
        flow.timers[key] = due_ms
    if stage in SETTLED_STAGES:
        _unblock_followers(flow, execution.activity_id)
    return execution


def _unblock_followers(flow: Flow, activity_id: str) -> None:
    visit = flow.visit
    visit.unsettled -= 1
    for follower in flow.plan.followers[activity_id]:
        visit.blockers[follower] -= 1
        if not visit.blockers[follower]:
            del visit.blockers[follower]
            flow.unblocked[follower] = None


def _supersede(flow: Flow, event: events.StepEvent) -> None:
    execution = _at(flow, event)
    if execution.stage == "running":
        flow.superseded[execution.attempt_id] = Superseded(
            event.phase_id, event.activity_id, event.index, execution.attempt
        )


@applies
def _opened(flow: Flow, event: events.ExecutionOpened) -> None:
    execution = _move(flow, event, "ready")
    execution.snapshot_seq, execution.input = flow.seq, event.input


@applies
def _reopened(flow: Flow, event: events.ExecutionReopened) -> None:
    key = execution_key(event.activity_id, event.index)
    execution = flow.visit.executions[key]
    if not execution.snapshot_seq:  # An expression failed before it opened, so it starts from nothing.
        del flow.visit.executions[key]
        flow.unblocked[key] = None
        return
    _restage(flow, key, "ready")
    execution.retries_used = execution.losses_in_a_row = 0
    execution.error, execution.fell_back, execution.permitted = None, False, event.permitted
    if execution.failures and execution.failures[-1].cause == "conflict":
        execution.snapshot_seq = flow.seq  # On the old snapshot it could only collide again.


@applies
def _attempt_started(flow: Flow, event: events.AttemptStarted) -> None:
    execution = _move(flow, event, "running", event.deadline_ms)
    execution.attempt, execution.attempt_id, execution.error = event.attempt, flow.seq, None
    execution.runner, execution.said, execution.permitted = event.runner, 0, False
    flow.attempts[flow.seq] = execution.key
    if flow.plan.activity[event.activity_id].effect == "ONCE":
        flow.effects.setdefault(flow.place_of(execution), Effect()).starts += 1


def _never_began(flow: Flow, execution: Execution) -> None:
    """The running attempt provably did nothing, so it does not count as a start of `ONCE` work."""
    if effect := flow.effects.get(flow.place_of(execution)):
        effect.starts -= 1
        execution.permitted = True


@applies
def _accepted(flow: Flow, event: events.AttemptAccepted) -> None:
    execution = _at(flow, event)
    execution.endpoint = event.endpoint
    if event.runner is not None:
        execution.runner = event.runner
    if event.deadline_ms is not None:
        flow.timers[execution.key] = event.deadline_ms


@applies
def _touched(flow: Flow, event: events.AttemptTouched) -> None:
    execution = _at(flow, event)
    execution.scratch = execution.scratch or Scratch()
    execution.scratch.apply(event.files, event.reads)


@applies
def _step_recorded(flow: Flow, event: events.StepRecorded) -> None:
    _at(flow, event).steps[event.name] = event.step


@applies
def _said(flow: Flow, event: events.Said) -> None:
    _at(flow, event).said += 1


@applies
def _parked(flow: Flow, event: events.ExecutionParked) -> None:
    execution = _at(flow, event)
    if execution.stage == "running":
        _never_began(flow, execution)
        execution.attempt -= 1
    _move(flow, event, "parked", event.due_ms).waiting_for = event.message


@applies
def _released(flow: Flow, event: events.ExecutionReleased) -> None:
    _move(flow, event, "ready")


@applies
def _fell_back(flow: Flow, event: events.FellBack) -> None:
    _move(flow, event, "ready").fell_back = True


@applies
def _resumed(flow: Flow, event: events.ExecutionResumed) -> None:
    execution = _move(flow, event, "ready")
    execution.answers[event.key], execution.permitted, execution.losses_in_a_row = event.answer, True, 0


@applies
def _attempt_failed(flow: Flow, event: events.AttemptFailed) -> None:
    if event.cause in events.UNCERTAIN:
        _supersede(flow, event)
    elif event.cause == "refused":
        _never_began(flow, _at(flow, event))
    execution = _move(flow, event, "faulted")
    execution.failures.append(FailedAttempt(event.attempt, event.cause, event.failure))
    execution.error = events.Error(event.failure.message, event.activity_id, event.failure.traceback)
    execution.losses_in_a_row = execution.losses_in_a_row + 1 if event.cause == "lost" else 0


@applies
def _retry_scheduled(flow: Flow, event: events.RetryScheduled) -> None:
    _move(flow, event, "backoff", event.due_ms).retries_used += event.counted


@applies
def _backoff_elapsed(flow: Flow, event: events.BackoffElapsed) -> None:
    _move(flow, event, "ready")


@applies
def _completed(flow: Flow, event: events.ExecutionCompleted) -> None:
    execution, activity = _move(flow, event, "completed"), flow.plan.activity[event.activity_id]
    execution.result, execution.files, execution.error = event.result, event.files, None
    execution.reads, execution.skill_version = event.reads, event.skill_version
    flow.variables.put(activity.output_key, Variable(event.result, activity.id), flow.seq)
    if event.files:
        flow.files.apply(event.files, flow.seq, activity.id)
    execution.steps, execution.answers = {}, {}
    if activity.effect == "ONCE" and (effect := flow.effects.get(flow.place_of(execution))):
        effect.completed, effect.result = True, event.result
    if isinstance(activity.work, Human):
        flow.rejected.pop(activity.id, None)
        if isinstance(event.result, dict) and event.result.get("approved") is False:
            flow.rejected[activity.id] = None


@applies
def _failed(flow: Flow, event: events.ExecutionFailed) -> None:
    _move(flow, event, "failed").error = event.error


@applies
def _skipped(flow: Flow, event: events.ExecutionSkipped) -> None:
    _move(flow, event, "skipped").error = event.error
    name = flow.plan.activity[event.activity_id].output_key
    left_over = flow.variables.get(name, flow.seq)
    if left_over is not UNSET and left_over.activity_id == event.activity_id:
        flow.variables.put(name, UNSET, flow.seq)


@applies
def _cancelled(flow: Flow, event: events.ExecutionCancelled) -> None:
    if flow.is_queued(_at(flow, event)):
        _never_began(flow, _at(flow, event))  # `ONCE` work begins only after its claim, which can no longer win.
    _supersede(flow, event)
    _move(flow, event, "cancelled")


@applies
def _late_outcome(flow: Flow, event: events.LateOutcome) -> None:
    flow.superseded[event.attempt_id].reported_seq = flow.seq


@applies
def _request_opened(flow: Flow, event: events.RequestOpened) -> None:
    request_id = event.question.request_id
    flow.requests[request_id] = Request(event.question, event.phase_id, event.activity_id, event.index, flow.updated_ms)
    flow.open_requests[request_id] = None
    if event.activity_id is None:
        flow.visit.request_id = request_id
    else:
        key = execution_key(event.activity_id, event.index)
        execution = _restage(flow, key, "asking", event.question.due_ms)
        execution.request_id, execution.attempt = request_id, event.attempt


@applies
def _request_closed(flow: Flow, event: events.RequestClosed) -> None:
    request = flow.requests[event.request_id]
    request.status, request.answer, request.by, request.closed_seq = event.status, event.answer, event.by, flow.seq
    request.question = replace(request.question, data=None)  # What was judged stays in the journal only.
    del flow.open_requests[event.request_id]
    if request.activity_id is not None:
        _restage(flow, execution_key(request.activity_id, request.index), "answered")
        work = flow.plan.activity[request.activity_id].work
        if isinstance(work, Human) and _rejects(work, event):
            flow.rejected[request.activity_id] = None


def _rejects(human: Human, event: events.RequestClosed) -> bool:
    if event.answer is None:
        return event.status == "expired" and human.on_timeout == "REJECT"
    return event.answer.decision == "reject" or (
        event.answer.decision == "complete" and not event.answer.value["approved"]
    )
