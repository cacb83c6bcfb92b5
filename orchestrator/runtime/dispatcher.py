"""Makes what runs match what each flow's durable state says should run.

That one comparison starts attempts, interrupts them and, after a crash, finds those that were left behind.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from phaseline.orchestrator.core.flow import commands
from phaseline.orchestrator.core.flow.assignments import service_of
from phaseline.orchestrator.core.flow.state import Flow
from phaseline.orchestrator.runtime.commit_loop import CommitLoop
from phaseline.orchestrator.runtime.local import LocalAttempts

if TYPE_CHECKING:
    from phaseline.orchestrator.runtime.remote.outposts import Outposts


class Dispatcher:
    def __init__(self, flows: CommitLoop[Flow], local: LocalAttempts, outposts: Callable[[], "Outposts"]) -> None:
        self._flows = flows
        self._local = local
        self._outposts = outposts
        self._give_up: dict[str, dict[int, Callable[[], None]]] = {}
        self._with_parked: set[str] = set()
        self._closed = False

    def reconcile(self, flow: Flow, first_new_seq: int) -> None:
        """An attempt is started only by the process whose commit began it: one with an id from `first_new_seq` on."""
        if self._closed:
            return
        known = self._give_up.setdefault(flow.id, {})
        for attempt_id in known.keys() - flow.attempts.keys():
            known.pop(attempt_id)()
        lost = []
        for attempt_id in sorted(flow.attempts.keys() - known.keys()):
            execution, is_new = flow.visit.executions[flow.attempts[attempt_id]], attempt_id >= first_new_seq
            if service := service_of(flow, execution):
                known[attempt_id] = self._outposts().run(flow, execution, service, is_new=is_new)
            elif is_new:
                known[attempt_id] = self._local.run(flow, execution)
            else:
                lost.append(attempt_id)
        if not known:
            del self._give_up[flow.id]
        if lost:
            self._flows.tell(flow.id, commands.Lose(lost))
        if flow.queues["parked"] or flow.id in self._with_parked:
            self._outposts().look_after_parked(flow)
            (self._with_parked.add if flow.queues["parked"] else self._with_parked.discard)(flow.id)

    def close(self) -> None:
        self._closed = True
