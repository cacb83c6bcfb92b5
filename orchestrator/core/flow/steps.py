"""Small makers of the events that several kinds of move share."""

from typing import TypedDict

from phaseline.bridge.values import Json
from phaseline.orchestrator.core.flow.events import (
    Detour,
    Error,
    Event,
    ExecutionFailed,
    FlowStopping,
    Question,
    RequestOpened,
)
from phaseline.orchestrator.core.flow.state import Execution, Flow
from phaseline.orchestrator.core.plan import Activity


class Step(TypedDict):
    activity_id: str
    phase_id: str
    index: int | None
    attempt: int


def step(flow: Flow, execution: Execution, *, next_attempt: bool = False) -> Step:
    """The fields that place an event at an execution."""
    return {
        "activity_id": execution.activity_id,
        "phase_id": flow.visit.phase_id,
        "index": execution.index,
        "attempt": execution.attempt + next_attempt,
    }


def fail(flow: Flow, execution: Execution, error: Error | str) -> list[Event]:
    """Fail an execution, and with it the flow."""
    if isinstance(error, str):
        error = Error(error, execution.activity_id)
    failed = ExecutionFailed(error, **step(flow, execution))
    return [failed] if flow.stopping else [failed, FlowStopping("failed", error=error)]


def new_request_id(flow: Flow) -> str:
    return "req_" + flow.derive("request", flow.seq)[:24]


def escalation(
    flow: Flow,
    execution: Execution | None,
    prompt: str,
    decisions: list[str],
    data: Json,
    detour: Detour | None = None,
    schema: Json = None,
) -> RequestOpened:
    """A request for a person to sort out what the flow cannot, at an execution or at the phase itself."""
    service = flow.plan.activity[execution.activity_id].policy.service if execution and not detour else None
    question = Question(
        new_request_id(flow), "escalation", prompt, decisions, schema, data, detour=detour, service=service
    )
    return (
        RequestOpened(question, **step(flow, execution)) if execution else RequestOpened(question, flow.visit.phase_id)
    )


def home_of(activity: Activity, index: int | None) -> str:
    return f"/agents/{activity.agent_id}" if index is None else f"/agents/{activity.agent_id}/{index}"
