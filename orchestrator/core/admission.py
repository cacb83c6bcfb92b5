"""Whether this engine can run a plan. What it cannot do is refused before the flow starts, never ignored."""

from collections.abc import Collection, Iterator

from phaseline.orchestrator.core.errors import Fault, did_you_mean
from phaseline.orchestrator.core.plan import Activity, Human, Plan, Task


def obstacles(plan: Plan, skills: Collection[str]) -> list[Fault]:
    settings = {"budget": plan.budget, "schedule": plan.schedule, "compensateOn": plan.compensate_on}
    faults = [Fault(key, _not_built(key)) for key, value in settings.items() if value]
    for activity in plan.activities:
        faults += [Fault(f'activity "{activity.id}"', message) for message in _activity_obstacles(activity, skills)]
    return faults


def _activity_obstacles(activity: Activity, skills: Collection[str]) -> Iterator[str]:
    work, policy = activity.work, activity.policy
    needs = {
        f"the type {activity.type}": not isinstance(work, Task | Human),
        "forEach": activity.for_each is not None,
        "compensate": activity.compensate is not None,
        "effect ONCE": activity.effect == "ONCE",
        f"executorType {policy.executor}": policy.executor != "local",
        "fallbackMode LOCAL": policy.fallback == "LOCAL",
        "assignees": isinstance(work, Human) and work.assignees is not None,
        "approvals": isinstance(work, Human) and work.approvals > 1,
    }
    yield from (_not_built(feature) for feature, needed in needs.items() if needed)
    if isinstance(work, Task) and policy.executor == "local" and work.skill_id not in skills:
        yield f'no skill "{work.skill_id}" is loaded{did_you_mean(work.skill_id, skills)}'


def _not_built(feature: str) -> str:
    return f"{feature} is not supported yet"
