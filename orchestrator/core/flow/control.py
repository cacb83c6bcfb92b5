"""An operator's commands. Asking for what already holds changes nothing."""

from phaseline.bridge.values import digest_of
from phaseline.orchestrator.core.errors import Conflict, Purged
from phaseline.orchestrator.core.flow import commands, events
from phaseline.orchestrator.core.flow.events import Detour, Event
from phaseline.orchestrator.core.flow.phases import PhaseManager
from phaseline.orchestrator.core.flow.state import Flow
from phaseline.orchestrator.core.flow.steps import step


def start(flow: Flow, command: commands.Start, now_ms: int) -> list[Event]:
    if not flow.seq:
        planned = events.FlowPlanned(
            command.definition_id, command.version, command.digest, command.salt, command.input, command.files
        )
        return [planned, events.FlowStarted()]
    if flow.purged:
        raise Purged(f"flow {flow.id} was purged")
    first_files = {path: file.digest for path, file in flow.tree(1).walk("/")}
    for part, same in (
        ("definition", command.definition_id == flow.definition_id),
        ("version", not command.pinned or command.version == flow.version),
        ("input", digest_of(command.input) == digest_of(flow.input)),
        ("set of files", {path: file and file.digest for path, file in command.files.items()} == first_files),
    ):
        if not same:
            raise Conflict(f"flow {flow.id} already exists, and was started with another {part}")
    return []


def pause(flow: Flow, command: commands.Pause, now_ms: int) -> list[Event]:
    _expect_unfinished(flow)
    return [] if flow.held else [events.FlowHeld(), *PhaseManager(flow, now_ms).on_flow_held()]


def resume(flow: Flow, command: commands.Resume, now_ms: int) -> list[Event]:
    _expect_unfinished(flow)
    if flow.held:
        return [events.FlowResumed()]
    if flow.needs_person:
        wanted = f"an answer to request {next(iter(flow.open_requests))}" if flow.open_requests else "advance"
        raise Conflict(f"expected flow {flow.id} to be held by pause, but it waits for {wanted}")
    return []


def advance(flow: Flow, command: commands.Advance, now_ms: int) -> list[Event]:
    _expect_unfinished(flow)
    if flow.visit.stage != "held":
        found = f"waits for an answer to request {next(iter(flow.open_requests))}" if flow.open_requests else "is not"
        raise Conflict(f"expected flow {flow.id} to be held between two phases, but it {found}")
    return [events.AdvanceGranted()]


def cancel(flow: Flow, command: commands.Cancel, now_ms: int) -> list[Event]:
    if flow.ending == "cancelled":
        return []
    _expect_unfinished(flow)
    return [events.FlowStopping("cancelled")]


def retry(flow: Flow, command: commands.RetryFlow, now_ms: int) -> list[Event]:
    if flow.ending != "failed":
        raise Conflict(f"expected flow {flow.id} to have failed, but it is {flow.status}")
    executions = flow.visit.executions.values() if flow.has_visit else ()
    stopped = [each for each in executions if each.stage in ("failed", "cancelled")]
    return [events.FlowRetried(), *(events.ExecutionReopened(**step(flow, each)) for each in stopped)]


def rollback(flow: Flow, command: commands.Rollback, now_ms: int) -> list[Event]:
    if flow.ending == "cancelled":
        raise Conflict(f"expected flow {flow.id} to be running, paused, failed or completed, but it is cancelled")
    if not flow.has_visit:
        raise Conflict(f"expected flow {flow.id} to have started a phase, but it has not")
    target = flow.visit.phase_id if command.to_phase_id is None else command.to_phase_id
    PhaseManager(flow, now_ms).check_target(target, "toPhase")
    detour = Detour(target, command.feedback)
    if flow.detour not in (None, detour):
        raise Conflict(f"flow {flow.id} is already rolling back, and waits for an attempt that it may not cancel")
    return [] if flow.detour else [events.RollbackBegan(detour)]


def purge(flow: Flow, command: commands.Purge, now_ms: int) -> list[Event]:
    if not flow.ending:
        raise Conflict(f"expected flow {flow.id} to have finished, but it is {flow.status}; cancel it first")
    return [events.FlowPurged()]


def abort(flow: Flow, command: commands.Abort, now_ms: int) -> list[Event]:
    if flow.ending:
        return []
    cancelled = [
        events.ExecutionCancelled(**step(flow, each)) for each in flow.open_executions() if each.stage == "running"
    ]
    return [events.FlowStopping("failed", error=events.Error(command.message, traceback=command.traceback)), *cancelled]


def _expect_unfinished(flow: Flow) -> None:
    if flow.ending:
        raise Conflict(f"expected flow {flow.id} to be running or paused, but it is {flow.ending}")
