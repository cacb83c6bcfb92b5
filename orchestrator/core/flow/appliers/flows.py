"""The events of a flow as a whole, and of its phases."""

from phaseline.orchestrator.core.flow import events
from phaseline.orchestrator.core.flow.appliers import applies
from phaseline.orchestrator.core.flow.state import Flow, Variable, Visit


@applies
def _started(flow: Flow, event: events.FlowStarted) -> None:
    """Only clients care."""


@applies
def _planned(flow: Flow, event: events.FlowPlanned) -> None:
    flow.definition_id, flow.version, flow.digest = event.definition_id, event.version, event.digest
    flow.salt, flow.input, flow.created_ms = event.salt, event.input, flow.updated_ms
    for name, value in event.input.items():
        flow.variables.put(name, Variable(value), flow.seq)
    flow.files.apply(event.files, flow.seq)


@applies
def _held(flow: Flow, event: events.FlowHeld) -> None:
    flow.held = True


@applies
def _resumed(flow: Flow, event: events.FlowResumed) -> None:
    flow.held = False


@applies
def _retried(flow: Flow, event: events.FlowRetried) -> None:
    flow.ending = flow.error = None
    if flow.has_visit:
        flow.visit.request_id = None


@applies
def _stopping(flow: Flow, event: events.FlowStopping) -> None:
    flow.stopping, flow.detour = event, None


@applies
def _ended(flow: Flow, event: events.FlowEnded) -> None:
    flow.ending, flow.output, flow.error = event.status, event.output, event.error
    flow.stopping, flow.held = None, False


@applies
def _purged(flow: Flow, event: events.FlowPurged) -> None:
    flow.purged = True


@applies
def _rollback_began(flow: Flow, event: events.RollbackBegan) -> None:
    flow.detour = event.detour
    flow.stopping = flow.ending = flow.output = flow.error = None


@applies
def _rolled_back(flow: Flow, event: events.PhaseRolledBack) -> None:
    place = flow.last_start(event.to_phase_id)
    undone, flow.branch = flow.branch[place:], flow.branch[:place]
    flow.variables.restore(undone[0].start_seq, flow.seq)
    flow.files.versions.restore(undone[0].start_seq, flow.seq)
    flow.rollback_seqs.append(flow.seq)
    flow.latest = {visit.phase_id: place for place, visit in enumerate(flow.branch)}
    flow.undone |= {visit.phase_id: None for visit in undone if visit.stage != "skipped"}
    flow.current, flow.detour = -1, None
    if event.feedback:
        flow.comments.append(event.feedback)
        ran = (each.activity_id for visit in undone for each in visit.executions.values() if each.snapshot_seq)
        for activity_id in dict.fromkeys(ran):
            flow.feedback.setdefault(activity_id, []).append(event.feedback)


@applies
def _phase_started(flow: Flow, event: events.PhaseStarted) -> None:
    activities = [flow.plan.activity[each] for each in flow.plan.phase[event.phase_id].activities]
    before = flow.last_start(event.phase_id)
    visit = _reach(flow, event.phase_id)
    visit.entry = 1 if before is None else flow.branch[before].entry + 1
    visit.unsettled = len(activities)
    visit.blockers = {activity.id: len(activity.after) for activity in activities if activity.after}
    flow.unblocked = {activity.id: None for activity in activities if not activity.after}
    flow.current = len(flow.branch) - 1
    flow.visits[event.phase_id] = flow.visits.get(event.phase_id, 0) + 1


@applies
def _phase_skipped(flow: Flow, event: events.PhaseSkipped) -> None:
    _reach(flow, event.phase_id).stage = "skipped"


def _reach(flow: Flow, phase_id: str) -> Visit:
    flow.latest[phase_id] = len(flow.branch)
    flow.undone.pop(phase_id, None)
    flow.branch.append(Visit(phase_id, flow.seq, flow.updated_ms))
    return flow.branch[-1]


@applies
def _phase_paused(flow: Flow, event: events.PhasePaused) -> None:
    if event.reason == "manual_advance":
        flow.visit.stage = "held"


@applies
def _phase_finished(flow: Flow, event: events.PhaseFinished) -> None:
    flow.visit.stage = "finished"


@applies
def _advance_granted(flow: Flow, event: events.AdvanceGranted) -> None:
    flow.visit.stage = "cleared"


@applies
def _visits_granted(flow: Flow, event: events.VisitsGranted) -> None:
    flow.visit_limits |= event.limits
    flow.visit.request_id = None


@applies
def _phase_advanced(flow: Flow, event: events.PhaseAdvanced) -> None:
    flow.visit.stage = "left"
