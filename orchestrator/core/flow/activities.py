"""The moves of an activity: opening it, starting its attempts, and what follows when one fails."""

from msgspec import UNSET

from phaseline.bridge.values import Json
from phaseline.orchestrator.core.errors import did_you_mean
from phaseline.orchestrator.core.expressions import ExpressionError, evaluate, holds
from phaseline.orchestrator.core.flow import events, people
from phaseline.orchestrator.core.flow.events import Detour, Error, Event
from phaseline.orchestrator.core.flow.phases import PhaseManager
from phaseline.orchestrator.core.flow.scope import Scope, VariablesAt
from phaseline.orchestrator.core.flow.state import Execution, Flow
from phaseline.orchestrator.core.flow.steps import fail, step
from phaseline.orchestrator.core.plan import Activity, Human, Policy

MAX_LOSSES_IN_A_ROW = 10
"""A skill that takes the process down with it must not do so for ever."""


def open_activity(flow: Flow, activity: Activity) -> list[Event]:
    execution = Execution(activity.id)
    try:
        # Once it has rejected, a change that makes its `when` false must not slip past the same person.
        if activity.when and activity.id not in flow.rejected and not holds(activity.when, Scope(flow)):
            return [events.ExecutionSkipped(**step(flow, execution))]
        return [events.ExecutionOpened(_computed_input(flow, activity), activity_id=activity.id)]
    except ExpressionError as error:
        return fail(flow, execution, str(error))


def start(flow: Flow, execution: Execution, phases: PhaseManager, now_ms: int, runner: str) -> list[Event]:
    """Choose how an execution that is ready goes on."""
    activity = flow.plan.activity[execution.activity_id]
    if isinstance(activity.work, Human):
        return people.ask(flow, execution, activity.work, phases, now_ms)
    if activity.effect == "ONCE" and not execution.permitted and _has_begun(flow, execution):
        return people.escalate(flow, execution, "has started before, and runs again only if a person says so", phases)
    timeout_ms, is_queued = activity.policy.timeout_ms, activity.policy.executor == "queue" and not execution.fell_back
    deadline_ms = None if timeout_ms is None or is_queued else now_ms + timeout_ms
    return [events.AttemptStarted(deadline_ms, runner, **step(flow, execution, next_attempt=True))]


def after_fault(flow: Flow, execution: Execution, phases: PhaseManager, now_ms: int) -> list[Event]:
    activity, last = flow.plan.activity[execution.activity_id], execution.failures[-1]
    policy, error = activity.policy, Error(last.failure.message, execution.activity_id, last.failure.traceback)
    may_retry = last.failure.retryable and execution.retries_used < policy.retry_count and not execution.fell_back
    if activity.effect == "ONCE" and not execution.permitted and (may_retry or last.cause in events.UNCERTAIN):
        return people.escalate(
            flow, execution, f"failed, and runs again only if a person says so: {error.message}", phases
        )
    if last.cause == "lost":
        if execution.losses_in_a_row <= MAX_LOSSES_IN_A_ROW:
            return _retry(flow, execution, error, now_ms, 0, counted=False)
    elif may_retry:
        delay_ms = last.failure.retry_after_ms
        if delay_ms is None:
            jitter = int(flow.derive("jitter", flow.seq)[:4], 16) / 0xFFFF
            delay_ms = round(backoff_ms(policy, execution.retries_used + 1) * (1 + jitter / 10))
        return _retry(flow, execution, error, now_ms, delay_ms, counted=True)
    return _fall_back(flow, execution, policy, error, phases)


def backoff_ms(policy: Policy, retry: int) -> int:
    factor = {"FIXED": 1, "LINEAR": retry, "EXPONENTIAL": 1 << min(retry - 1, 62)}[policy.retry_backoff]
    return min(policy.retry_delay_ms * factor, policy.retry_max_delay_ms)


def _has_begun(flow: Flow, execution: Execution) -> bool:
    effect = flow.effects.get(flow.place_of(execution))
    return effect is not None and effect.starts > 0


def _retry(flow: Flow, execution: Execution, error: Error, now_ms: int, delay_ms: int, *, counted: bool) -> list[Event]:
    scheduled = events.RetryScheduled(now_ms + delay_ms, error, counted, **step(flow, execution))
    return [scheduled] if delay_ms else [scheduled, events.BackoffElapsed(**step(flow, execution))]


def _fall_back(flow: Flow, execution: Execution, policy: Policy, error: Error, phases: PhaseManager) -> list[Event]:
    if policy.fallback == "LOCAL" and not execution.fell_back:
        return [events.FellBack(error, **step(flow, execution))]
    if policy.fallback == "SKIP":
        return [events.ExecutionSkipped(error, **step(flow, execution))]
    if policy.fallback == "HUMAN_ESCALATE":
        return people.escalate(flow, execution, f"failed: {error.message}", phases)
    if policy.fallback == "ROLLBACK":
        detour = Detour(policy.rollback_to, f'"{execution.activity_id}" failed: {error.message}')
        return people.go_back(flow, execution, events.ExecutionFailed(error, **step(flow, execution)), detour, phases)
    return fail(flow, execution, error)


def _computed_input(flow: Flow, activity: Activity) -> Json:
    if activity.input is not None:
        scope = Scope(flow)
        return {name: evaluate(expression, scope) for name, expression in activity.input.items()}
    name = activity.input_key
    if name is not None and name not in flow.plan.output_keys and name not in VariablesAt(flow, flow.seq):
        known = [*flow.plan.output_keys, *VariablesAt(flow, flow.seq)]
        raise ExpressionError(f'its inputKey is "{name}", but there is no such variable{did_you_mean(name, known)}')
    return UNSET
