"""Makes what runs in this process match what each flow's durable state says should run.

That one comparison starts attempts, interrupts them and, after a crash, finds those that were lost.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping

from phaseline.bridge.limits import Limits
from phaseline.bridge.outcomes import Assignment, Failure, Outcome
from phaseline.bridge.values import Json
from phaseline.executors.runner import Runner
from phaseline.executors.skill import Skill
from phaseline.orchestrator.core.flow import commands
from phaseline.orchestrator.core.flow.assignments import assignment_of
from phaseline.orchestrator.core.flow.frames import step_frame
from phaseline.orchestrator.core.flow.scope import VariablesAt
from phaseline.orchestrator.core.flow.state import Flow
from phaseline.orchestrator.runtime.commit_loop import CommitLoop
from phaseline.orchestrator.runtime.subscriptions import Subscriptions
from phaseline.vfs.blobs import Blobs
from phaseline.vfs.manifest import Tree

logger = logging.getLogger("phaseline.skills")


class Dispatcher:
    def __init__(
        self,
        flows: CommitLoop[Flow],
        subscriptions: Subscriptions,
        skills: Mapping[str, Skill],
        runner: Runner,
        blobs: Blobs,
        limits: Limits,
    ) -> None:
        self.flows = flows
        self.subscriptions = subscriptions
        self.blobs = blobs
        self.limits = limits
        self._skills = skills
        self._runner = runner
        self._loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()
        self._attempts: dict[str, dict[int, _Attempt]] = {}
        self._closed = False

    def reconcile(self, flow: Flow, first_new_seq: int) -> None:
        """An attempt is run only by the process whose commit started it: one with an id from `first_new_seq` on."""
        if self._closed:
            return
        running = self._attempts.setdefault(flow.id, {})
        for attempt_id in running.keys() - flow.attempts.keys():
            running.pop(attempt_id).give_up()
        lost = []
        for attempt_id in sorted(flow.attempts.keys() - running.keys()):
            if attempt_id >= first_new_seq:
                running[attempt_id] = self._start(flow, attempt_id)
            else:
                lost.append(attempt_id)
        if not running:
            del self._attempts[flow.id]
        if lost:
            self.flows.tell(flow.id, commands.Lose(lost))

    def close(self) -> None:
        """Interrupt what is running. The next start finds it lost, and runs it again."""
        self._closed = True
        for running in self._attempts.values():
            for attempt in running.values():
                attempt.give_up()
        self._runner.close()

    def on_loop(self, function: Callable[..., None], *arguments: object) -> None:
        if threading.get_ident() == self._thread_id:
            function(*arguments)
        elif not self._closed:
            self._loop.call_soon_threadsafe(function, *arguments)

    def _start(self, flow: Flow, attempt_id: int) -> "_Attempt":
        execution = flow.visit.executions[flow.attempts[attempt_id]]
        assignment = assignment_of(flow, execution)
        attempt = _Attempt(self, flow, attempt_id, execution.snapshot_seq, assignment)
        if skill := self._skills.get(assignment.skill_id):
            attempt.interrupt = self._runner.start(skill, assignment, attempt, attempt.report)
        else:  # The flow began under a process that had it.
            attempt.report(Failure(f'no skill "{assignment.skill_id}" is loaded', retryable=False))
        return attempt


class _Attempt:
    """An attempt that runs in this process, and the `Host` of its `Context`."""

    def __init__(
        self, dispatcher: Dispatcher, flow: Flow, attempt_id: int, snapshot_seq: int, assignment: Assignment
    ) -> None:
        self.blobs = dispatcher.blobs
        self.limits = dispatcher.limits
        self.cancelled = False
        self.interrupt: Callable[[], object] | None = None
        self._dispatcher = dispatcher
        self._flow = flow
        self._id = attempt_id
        self._snapshot_seq = snapshot_seq
        self._assignment = assignment
        self._reported = False

    def snapshot(self) -> Tree:
        return self._flow.tree(self._snapshot_seq)

    def variables(self) -> Mapping[str, Json]:
        return VariablesAt(self._flow, self._snapshot_seq)

    def progress(self, message: str, data: dict[str, Json]) -> None:
        self._dispatcher.on_loop(self._publish, message, data)

    def say(self, text: str) -> None:
        self._dispatcher.on_loop(self._dispatcher.flows.tell, self._flow.id, commands.Say(self._id, text))

    def report(self, outcome: Outcome) -> None:
        self._reported, self.interrupt = True, None
        if isinstance(outcome, Failure) and not self.cancelled:
            at, detail = self._assignment, outcome.traceback or outcome.message
            logger.warning('attempt %d at "%s" of flow %s failed:\n%s', at.attempt, at.activity_id, at.flow_id, detail)
        self._dispatcher.flows.tell(self._flow.id, commands.Report(self._id, outcome))

    def give_up(self) -> None:
        self.cancelled = True
        if self.interrupt:
            self.interrupt()

    def _publish(self, message: str, data: dict[str, Json]) -> None:
        if not (self.cancelled or self._reported):
            at = self._assignment
            frame = step_frame(at.activity_id, at.phase_id, at.index, at.attempt, "progress")
            self._dispatcher.subscriptions.publish(at.flow_id, frame | {"message": message, "data": data})
