"""The only code that changes a flow's state. It decides nothing and runs no expression, so replay is exact."""

from collections.abc import Callable
from typing import TypeAlias

from phaseline.orchestrator.core.flow import events
from phaseline.orchestrator.core.flow.appliers import APPLIERS, executions, flows  # noqa: F401 (they register)
from phaseline.orchestrator.core.flow.state import Flow
from phaseline.orchestrator.core.plan import Plan

Plans: TypeAlias = Callable[[str], Plan]
"""Gives the plan that has a digest."""


def evolve(flow: Flow, event: events.Event, time_ms: int, plans: Plans) -> None:
    flow.seq += 1
    flow.updated_ms = time_ms
    if isinstance(event, events.FlowPlanned):
        flow.plan = plans(event.digest)
    APPLIERS[type(event)](flow, event)
