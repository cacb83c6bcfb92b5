"""The facts that runners and timers report about attempts.

Only an attempt that is in `flow.attempts` counts. What any other says changes nothing.
"""

from phaseline.bridge.outcomes import Failure, Success
from phaseline.orchestrator.core.flow import commands, events
from phaseline.orchestrator.core.flow.events import Event
from phaseline.orchestrator.core.flow.state import Execution, Flow
from phaseline.orchestrator.core.flow.steps import step
from phaseline.orchestrator.core.streams import Tick
from phaseline.vfs.manifest import Changes, Overlay, same_content


def report(flow: Flow, command: commands.Report, now_ms: int) -> list[Event]:
    outcome, execution = command.outcome, _execution_of(flow, command.attempt_id)
    if execution is None:
        return _keep_late(flow, command)
    if not isinstance(outcome, Success):
        return [events.AttemptFailed(outcome, **step(flow, execution))]
    if outcome.files and (collision := _collision(flow, execution, outcome.files)):
        return [events.AttemptFailed(Failure(collision, retryable=False), "conflict", **step(flow, execution))]
    return [
        events.ExecutionCompleted(
            outcome.result, outcome.files, outcome.reads, outcome.skill_version, **step(flow, execution)
        )
    ]


def say(flow: Flow, command: commands.Say, now_ms: int) -> list[Event]:
    execution = _execution_of(flow, command.attempt_id)
    return [events.Said(command.text, **step(flow, execution))] if execution else []


def lose(flow: Flow, command: commands.Lose, now_ms: int) -> list[Event]:
    failure = Failure("the attempt was lost, because the process that ran it stopped")
    executions = (_execution_of(flow, attempt_id) for attempt_id in dict.fromkeys(command.attempt_ids))
    return [events.AttemptFailed(failure, "lost", **step(flow, execution)) for execution in executions if execution]


def tick(flow: Flow, command: Tick, now_ms: int) -> list[Event]:
    return [_fire(flow, flow.visit.executions[key]) for key, due_ms in flow.timers.items() if due_ms <= now_ms]


def _fire(flow: Flow, execution: Execution) -> Event:
    if execution.stage == "backoff":
        return events.BackoffElapsed(**step(flow, execution))
    if execution.stage == "asking":
        return events.RequestClosed(flow.request_of(execution).question.request_id, "expired")
    timeout_ms = flow.plan.activity[execution.activity_id].policy.timeout_ms
    failure = Failure(f"the attempt timed out after {timeout_ms} ms")
    return events.AttemptFailed(failure, "timeout", **step(flow, execution))


def _execution_of(flow: Flow, attempt_id: int) -> Execution | None:
    key = flow.attempts.get(attempt_id)
    return None if key is None else flow.visit.executions[key]


def _keep_late(flow: Flow, command: commands.Report) -> list[Event]:
    late = flow.superseded.get(command.attempt_id)
    if late is None or late.reported_seq:
        return []  # A repeat of what is already recorded.
    return [
        events.LateOutcome(
            command.attempt_id,
            command.outcome,
            activity_id=late.activity_id,
            phase_id=late.phase_id,
            index=late.index,
            attempt=late.attempt,
        )
    ]


def _collision(flow: Flow, execution: Execution, changes: Changes) -> str | None:
    """Why these changes cannot be laid over what others have published since the execution's snapshot."""
    if flow.files_changed_seq <= execution.snapshot_seq:
        return None
    then, now = flow.tree(execution.snapshot_seq), flow.tree()
    merged = Overlay(now, changes)
    for path, file in changes.items():
        theirs = now.get(path)
        if not same_content(theirs, then.get(path)) and not same_content(theirs, file):
            return f'"{_writer(flow, execution, path)}" and "{execution.key}" ran side by side and both changed {path}'
        if file and (other := merged.obstacle(path)):
            writer = _writer(flow, execution, other)
            return f'"{execution.key}" wrote {path}, which cannot stand beside {other} of "{writer}"'
    return None


def _writer(flow: Flow, loser: Execution, path: str) -> str:
    others = (each for each in reversed(flow.visit.executions.values()) if each is not loser and path in each.files)
    return next((each.key for each in others), "another activity")
