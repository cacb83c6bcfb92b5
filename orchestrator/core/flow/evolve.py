"""The only code that changes a flow's state. It decides nothing and runs no expression, so replay is exact."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, get_type_hints

from msgspec import UNSET
from msgspec.structs import replace

from phaseline.orchestrator.core.flow import events
from phaseline.orchestrator.core.flow.state import (
    SETTLED_STAGES,
    Execution,
    FailedAttempt,
    Flow,
    Request,
    Stage,
    Superseded,
    Variable,
    Visit,
    execution_key,
)
from phaseline.orchestrator.core.plan import Human, Plan

Plans: TypeAlias = Callable[[str], Plan]
"""Gives the plan that has a digest."""

Applier = TypeVar("Applier", bound=Callable[[Flow, Any], None])

_APPLIERS: dict[type, Callable[[Flow, Any], None]] = {}


def evolve(flow: Flow, event: events.Event, time_ms: int, plans: Plans) -> None:
    flow.seq += 1
    flow.updated_ms = time_ms
    if isinstance(event, events.FlowPlanned):
        flow.plan = plans(event.digest)
    _APPLIERS[type(event)](flow, event)


def _applies(applier: Applier) -> Applier:
    """Register a function for the type of its `event` parameter."""
    _APPLIERS[get_type_hints(applier)["event"]] = applier
    return applier


for _changes_nothing in (events.FlowStarted, events.Said):
    _APPLIERS[_changes_nothing] = lambda flow, event: None


# The flow


@_applies
def _planned(flow: Flow, event: events.FlowPlanned) -> None:
    flow.definition_id, flow.version, flow.digest = event.definition_id, event.version, event.digest
    flow.salt, flow.input, flow.created_ms = event.salt, event.input, flow.updated_ms
    for name, value in event.input.items():
        flow.variables.put(name, Variable(value), flow.seq)
    flow.files.apply(event.files, flow.seq)


@_applies
def _held(flow: Flow, event: events.FlowHeld) -> None:
    flow.held = True


@_applies
def _resumed(flow: Flow, event: events.FlowResumed) -> None:
    flow.held = False


@_applies
def _retried(flow: Flow, event: events.FlowRetried) -> None:
    flow.ending = flow.error = None
    if flow.has_visit:
        flow.visit.request_id = None


@_applies
def _stopping(flow: Flow, event: events.FlowStopping) -> None:
    flow.stopping, flow.detour = event, None


@_applies
def _ended(flow: Flow, event: events.FlowEnded) -> None:
    flow.ending, flow.output, flow.error = event.status, event.output, event.error
    flow.stopping, flow.held = None, False


@_applies
def _rollback_began(flow: Flow, event: events.RollbackBegan) -> None:
    flow.detour = event.detour
    flow.stopping = flow.ending = flow.output = flow.error = None


@_applies
def _rolled_back(flow: Flow, event: events.PhaseRolledBack) -> None:
    place = flow.last_start(event.to_phase_id)
    undone, flow.branch = flow.branch[place:], flow.branch[:place]
    flow.variables.restore(undone[0].start_seq, flow.seq)
    flow.files.versions.restore(undone[0].start_seq, flow.seq)
    flow.files_changed_seq = flow.seq
    flow.rollback_seqs.append(flow.seq)
    flow.latest = {visit.phase_id: place for place, visit in enumerate(flow.branch)}
    flow.undone |= {visit.phase_id: None for visit in undone if visit.stage != "skipped"}
    flow.current, flow.detour = -1, None
    if event.feedback:
        flow.comments.append(event.feedback)
        ran = (each.activity_id for visit in undone for each in visit.executions.values() if each.snapshot_seq)
        for activity_id in dict.fromkeys(ran):
            flow.feedback.setdefault(activity_id, []).append(event.feedback)


# Phases


@_applies
def _phase_started(flow: Flow, event: events.PhaseStarted) -> None:
    activities = [flow.plan.activity[each] for each in flow.plan.phase[event.phase_id].activities]
    visit = _reach(flow, event.phase_id)
    visit.unsettled = len(activities)
    visit.blockers = {activity.id: len(activity.after) for activity in activities if activity.after}
    flow.unblocked = {activity.id: None for activity in activities if not activity.after}
    flow.current = len(flow.branch) - 1
    flow.visits[event.phase_id] = flow.visits.get(event.phase_id, 0) + 1


@_applies
def _phase_skipped(flow: Flow, event: events.PhaseSkipped) -> None:
    _reach(flow, event.phase_id).stage = "skipped"


def _reach(flow: Flow, phase_id: str) -> Visit:
    flow.latest[phase_id] = len(flow.branch)
    flow.undone.pop(phase_id, None)
    flow.branch.append(Visit(phase_id, flow.seq, flow.updated_ms))
    return flow.branch[-1]


@_applies
def _phase_paused(flow: Flow, event: events.PhasePaused) -> None:
    if event.reason == "manual_advance":
        flow.visit.stage = "held"


@_applies
def _phase_finished(flow: Flow, event: events.PhaseFinished) -> None:
    flow.visit.stage = "finished"


@_applies
def _advance_granted(flow: Flow, event: events.AdvanceGranted) -> None:
    flow.visit.stage = "cleared"


@_applies
def _visits_granted(flow: Flow, event: events.VisitsGranted) -> None:
    flow.visit_limits |= event.limits
    flow.visit.request_id = None


@_applies
def _phase_advanced(flow: Flow, event: events.PhaseAdvanced) -> None:
    flow.visit.stage = "left"


# Executions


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
    execution.stage = stage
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
    execution = flow.visit.executions[execution_key(event.activity_id, event.index)]
    if execution.stage == "running":
        flow.superseded[execution.attempt_id] = Superseded(
            event.phase_id, event.activity_id, event.index, execution.attempt
        )


@_applies
def _opened(flow: Flow, event: events.ExecutionOpened) -> None:
    execution = _move(flow, event, "ready")
    execution.snapshot_seq, execution.input = flow.seq, event.input


@_applies
def _reopened(flow: Flow, event: events.ExecutionReopened) -> None:
    key = execution_key(event.activity_id, event.index)
    execution = flow.visit.executions[key]
    if not execution.snapshot_seq:  # An expression failed before it opened, so it starts from nothing.
        del flow.visit.executions[key]
        flow.unblocked[key] = None
        return
    _restage(flow, key, "ready")
    execution.retries_used = execution.losses_in_a_row = 0
    execution.error = None
    if execution.failures and execution.failures[-1].cause == "conflict":
        execution.snapshot_seq = flow.seq  # On the old snapshot it could only collide again.


@_applies
def _attempt_started(flow: Flow, event: events.AttemptStarted) -> None:
    execution = _move(flow, event, "running", event.deadline_ms)
    execution.attempt, execution.attempt_id, execution.error = event.attempt, flow.seq, None
    flow.attempts[flow.seq] = execution.key


@_applies
def _attempt_failed(flow: Flow, event: events.AttemptFailed) -> None:
    if event.cause in ("timeout", "lost"):
        _supersede(flow, event)
    execution = _move(flow, event, "faulted")
    execution.failures.append(FailedAttempt(event.attempt, event.cause, event.failure))
    execution.error = events.Error(event.failure.message, event.activity_id, event.failure.traceback)
    execution.losses_in_a_row = execution.losses_in_a_row + 1 if event.cause == "lost" else 0


@_applies
def _retry_scheduled(flow: Flow, event: events.RetryScheduled) -> None:
    _move(flow, event, "backoff", event.due_ms).retries_used += event.counted


@_applies
def _backoff_elapsed(flow: Flow, event: events.BackoffElapsed) -> None:
    _move(flow, event, "ready")


@_applies
def _completed(flow: Flow, event: events.ExecutionCompleted) -> None:
    execution, activity = _move(flow, event, "completed"), flow.plan.activity[event.activity_id]
    execution.result, execution.files, execution.error = event.result, event.files, None
    execution.reads, execution.skill_version = event.reads, event.skill_version
    flow.variables.put(activity.output_key, Variable(event.result, activity.id), flow.seq)
    if event.files:
        flow.files.apply(event.files, flow.seq, activity.id)
        flow.files_changed_seq = flow.seq
    if isinstance(activity.work, Human):
        flow.rejected.pop(activity.id, None)
        if isinstance(event.result, dict) and event.result.get("approved") is False:
            flow.rejected[activity.id] = None


@_applies
def _failed(flow: Flow, event: events.ExecutionFailed) -> None:
    _move(flow, event, "failed").error = event.error


@_applies
def _skipped(flow: Flow, event: events.ExecutionSkipped) -> None:
    _move(flow, event, "skipped").error = event.error
    name = flow.plan.activity[event.activity_id].output_key
    left_over = flow.variables.get(name, flow.seq)
    if left_over is not UNSET and left_over.activity_id == event.activity_id:
        flow.variables.put(name, UNSET, flow.seq)


@_applies
def _cancelled(flow: Flow, event: events.ExecutionCancelled) -> None:
    _supersede(flow, event)
    _move(flow, event, "cancelled")


@_applies
def _late_outcome(flow: Flow, event: events.LateOutcome) -> None:
    flow.superseded[event.attempt_id].reported_seq = flow.seq


# Requests


@_applies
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


@_applies
def _request_closed(flow: Flow, event: events.RequestClosed) -> None:
    request = flow.requests[event.request_id]
    request.status, request.answer, request.by, request.closed_seq = event.status, event.answer, event.by, flow.seq
    request.question = replace(request.question, data=None)  # What was judged stays in the journal only.
    del flow.open_requests[event.request_id]
    if request.activity_id is not None:
        _restage(flow, execution_key(request.activity_id, request.index), "answered")
        if event.answer and event.answer.decision == "reject":
            flow.rejected[request.activity_id] = None
