"""From a command to events.

A handler records only its fact, or refuses. One loop then asks for the next move and applies it until none is
left, so no handler predicts state. When the loop ends, the flow is finished, is running something, or is
waiting for something that has a name.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import force_setattr

from phaseline.orchestrator.core.errors import NotFound
from phaseline.orchestrator.core.flow import activities, answers, attempts, commands, control, parking, people
from phaseline.orchestrator.core.flow.draining import drain
from phaseline.orchestrator.core.flow.events import Error, Event, FlowStopping
from phaseline.orchestrator.core.flow.evolve import Plans, evolve
from phaseline.orchestrator.core.flow.phases import PhaseManager
from phaseline.orchestrator.core.flow.state import Flow
from phaseline.orchestrator.core.streams import Summary, Tick

_HANDLERS: dict[type, Callable[[Flow, Any, int], list[Event]]] = {
    commands.Start: control.start,
    commands.Pause: control.pause,
    commands.Resume: control.resume,
    commands.Advance: control.advance,
    commands.Cancel: control.cancel,
    commands.RetryFlow: control.retry,
    commands.Rollback: control.rollback,
    commands.Purge: control.purge,
    commands.Claim: attempts.claim,
    commands.Abort: control.abort,
    commands.Respond: answers.respond,
    commands.Report: attempts.report,
    commands.Say: attempts.say,
    commands.RecordStep: attempts.record_step,
    commands.Access: attempts.access,
    commands.Accept: attempts.accept,
    commands.Fail: attempts.fail,
    commands.Return: parking.give_back,
    commands.Repark: parking.repark,
    commands.Release: parking.release,
    commands.Lose: attempts.lose,
    Tick: attempts.tick,
}

_MAX_IDLE_VISITS = 10_000
"""How many phases one decision may enter. Only a loop in which nothing runs can get that far."""


class Flows:
    """The kind of stream that a flow is."""

    namespace = ""
    snapshot_format = 1

    def __init__(self, plans: Plans, runner: str = "") -> None:
        self._plans = plans
        self._runner = runner

    def blank(self, stream_id: str) -> Flow:
        return Flow(stream_id)

    def decide(self, flow: Flow, command: commands.Command | Tick, now_ms: int) -> list[Event]:
        if not isinstance(command, commands.Start):
            expect_started(flow)
        decided: list[Event] = []
        branch_limit = len(flow.branch) + _MAX_IDLE_VISITS
        move = _HANDLERS[type(command)](flow, command, now_ms)
        while move:
            for event in move:
                evolve(flow, event, now_ms, self._plans)
                if (status := flow.status) != "running":
                    force_setattr(event, "flow_status", status)  # Known only now, and nobody has seen the event.
            decided += move
            if len(flow.branch) > branch_limit and not (flow.stopping or flow.ending):
                move = _give_up(f"the flow passed {_MAX_IDLE_VISITS:,} phases in a row without running anything")
            else:
                move = _next_move(flow, now_ms, self._runner)
        return decided

    def evolve(self, flow: Flow, event: Event, time_ms: int) -> None:
        evolve(flow, event, time_ms, self._plans)

    def summarize(self, flow: Flow) -> Summary:
        phase_id = flow.visit.phase_id if flow.has_visit else ""
        runners = {flow.visit.executions[key].runner for key in flow.attempts.values()}
        if flow.queues["parked"]:
            runners.add("")
        return Summary(flow.status, phase_id, sorted(runners), min(flow.timers.values()) if flow.timers else None)

    def thaw(self, snapshot: bytes) -> Flow:
        flow = msgspec.json.decode(snapshot, type=Flow)
        flow.plan = self._plans(flow.digest)
        return flow


def expect_started(flow: Flow) -> None:
    if not flow.seq or flow.purged:
        raise NotFound(f"there is no flow {flow.id}")


def _next_move(flow: Flow, now_ms: int, runner: str) -> list[Event]:
    if flow.ending:
        return []
    phases = PhaseManager(flow, now_ms)
    if flow.stopping or flow.detour:
        return drain(flow, phases)
    if not flow.has_visit:
        return phases.on_flow_started()
    if execution := flow.first("faulted"):
        return activities.after_fault(flow, execution, phases, now_ms)
    if execution := flow.first("answered"):
        return people.after_answer(flow, execution, phases)
    if flow.held:
        return []
    for activity_id in flow.unblocked:
        return activities.open_activity(flow, flow.plan.activity[activity_id])
    if execution := flow.first("ready"):
        return activities.start(flow, execution, phases, now_ms, runner)
    move = phases.on_activity_settled()
    if move or flow.attempts or flow.timers or flow.queues["parked"] or flow.needs_person:
        return move
    return _give_up("the flow has stalled: nothing runs and nothing is awaited. This is a bug in Phaseline")


def _give_up(message: str) -> list[Event]:
    return [FlowStopping("failed", error=Error(message))]
