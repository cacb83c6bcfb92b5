"""Asking a model until what it writes passes a check."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from phaseline.bridge.limits import Limits
from phaseline.bridge.outcomes import Brief
from phaseline.executors.agent.kit import Kit
from phaseline.executors.agent.models import Model
from phaseline.executors.agent.replies import Message, Prompt
from phaseline.executors.skill import NonRetryable, Retry
from phaseline.orchestrator.core.errors import Invalid, Unavailable

Result = TypeVar("Result")

ROUNDS = 5


async def ask_until(
    kit: Kit, model_name: str | None, system: str, user: str, judge: Callable[[str], Awaitable[Result]]
) -> Result:
    """What `judge` makes of the model's text. The `Invalid` that it raises goes back to the model, and at last out."""
    for obstacle in kit.obstacles(Brief(model=model_name), {}, Limits()):
        raise Invalid(obstacle)
    settings = kit.model(model_name)
    assert settings
    messages: list[Message] = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    async with contextlib.AsyncExitStack() as stack:
        model = Model(kit, settings, stack)
        for _ in range(ROUNDS):
            try:
                async with model.turn():
                    reply, _ = await model.ask(Prompt(messages, [], [], False, None), lambda text, offset: None)
            except (Retry, NonRetryable) as error:
                raise Unavailable(str(error)) from None
            try:
                return await judge(reply.message["content"])
            except Invalid as refusal:
                last = refusal
            reply.message.pop("tool_calls", None)
            messages += [reply.message, {"role": "user", "content": f"{last}\nMend this, and write the whole again."}]
    raise Invalid(f"after {ROUNDS} tries by the model, {last.message}", last.errors)
