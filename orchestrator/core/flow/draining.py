"""Bringing a flow to rest before it ends or rolls back.

A failure lets running attempts finish, so that `retry` has less to do. A rollback waits for `ONCE` attempts,
so that it knows what they did. Everything else cancels them.
"""

from phaseline.orchestrator.core.flow import events
from phaseline.orchestrator.core.flow.events import Event
from phaseline.orchestrator.core.flow.phases import PhaseManager
from phaseline.orchestrator.core.flow.state import Execution, Flow
from phaseline.orchestrator.core.flow.steps import step


def drain(flow: Flow, phases: PhaseManager) -> list[Event]:
    if flow.open_requests:
        return [events.RequestClosed(request_id, "withdrawn") for request_id in flow.open_requests]
    unsettled = flow.open_executions()
    if stopped := [_stop(flow, execution) for execution in unsettled if not _may_finish(flow, execution)]:
        return stopped
    if unsettled:
        return []
    if flow.detour:
        return phases.on_drained(flow.detour)
    assert flow.stopping
    if flow.stopping.status == "completed" and flow.visit.stage == "active":
        return [phases.summary()]
    return [events.FlowEnded(flow.stopping.status, flow.stopping.output, flow.stopping.error)]


def _may_finish(flow: Flow, execution: Execution) -> bool:
    if execution.stage != "running":
        return False
    if flow.stopping:
        return flow.stopping.status == "failed"
    return flow.plan.activity[execution.activity_id].effect == "ONCE" and not flow.is_queued(execution)


def _stop(flow: Flow, execution: Execution) -> Event:
    if execution.stage == "faulted" and execution.error:
        return events.ExecutionFailed(execution.error, **step(flow, execution))
    return events.ExecutionCancelled(**step(flow, execution))
