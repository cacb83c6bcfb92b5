"""What the runner of an attempt is told."""

from phaseline.bridge.outcomes import Assignment
from phaseline.orchestrator.core.flow.scope import input_of
from phaseline.orchestrator.core.flow.state import Execution, Flow
from phaseline.orchestrator.core.flow.steps import home_of
from phaseline.orchestrator.core.plan import Task


def assignment_of(flow: Flow, execution: Execution) -> Assignment:
    activity, visit = flow.plan.activity[execution.activity_id], flow.visit
    assert isinstance(activity.work, Task)
    return Assignment(
        flow_id=flow.id,
        phase_id=visit.phase_id or None,
        activity_id=activity.id,
        skill_id=(execution.fell_back and activity.policy.fallback_skill_id) or activity.work.skill_id,
        attempt=execution.attempt,
        idempotency_key=flow.derive("execution", visit.start_seq, execution.key)[:32],
        home=home_of(activity, execution.index),
        input=input_of(flow, execution),
        params=activity.params,
        feedback=list(flow.feedback.get(activity.id, ())),
        index=execution.index,
        deadline_ms=flow.timers.get(execution.key),
        steps=dict(execution.steps),
        answers=dict(execution.answers),
    )
