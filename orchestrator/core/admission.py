"""Whether this engine can run a plan. What it cannot do is refused before the flow starts, never ignored."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from phaseline.bridge.faults import Fault, did_you_mean
from phaseline.bridge.names import name_fault
from phaseline.orchestrator.core.plan import Activity, Agent, Human, Plan, Task


@dataclass(frozen=True)
class Abilities:
    """What an engine has to run work with."""

    skills: Collection[str]
    services: Collection[str] = ()
    queues: bool = False


def obstacles(plan: Plan, abilities: Abilities) -> list[Fault]:
    faults = [Fault("budget", _not_built("budget"))] if plan.budget else []
    for activity in plan.activities:
        faults += [Fault(f'activity "{activity.id}"', message) for message in _activity_obstacles(activity, abilities)]
    return faults


def _activity_obstacles(activity: Activity, abilities: Abilities) -> Iterator[str]:
    work, policy = activity.work, activity.policy
    needs = {
        "the type AGENT": isinstance(work, Agent),
        "assignees": isinstance(work, Human) and work.assignees is not None,
        "approvals": isinstance(work, Human) and work.approvals > 1,
    }
    yield from (_not_built(feature) for feature, needed in needs.items() if needed)
    local_skills = [policy.fallback_skill_id] if policy.fallback_skill_id else []
    if isinstance(work, Task) and policy.executor == "local":
        local_skills.append(work.skill_id)
    if activity.compensate and policy.executor == "local":
        local_skills.append(activity.compensate)
    for skill_id in dict.fromkeys(local_skills):
        if skill_id not in abilities.skills:
            yield f'no skill "{skill_id}" is loaded{did_you_mean(skill_id, abilities.skills)}'
    if policy.executor == "remote" and policy.service not in abilities.services:
        hint = (
            did_you_mean(policy.service or "", abilities.services) or f"; add one with --service {policy.service}=URL"
        )
        yield f'there is no service "{policy.service}"{hint}'
    if policy.executor == "queue" and not abilities.queues:
        yield "executorType queue needs Kafka, and this engine runs in embedded mode"
    elif policy.executor == "queue" and (fault := name_fault(policy.service or "")):
        yield f"the queue's name {fault}"


def _not_built(feature: str) -> str:
    return f"{feature} is not supported yet"
