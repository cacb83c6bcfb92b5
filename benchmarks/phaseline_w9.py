"""w9 on Phaseline: three phases of three steps, with default settings.

default:  the engine and the skills in this process.
files:    each step also writes a 1 KB file, and reads that of the step before.
ws, http: this process is a client of `phaseline serve`, which reaches `phaseline executor` by that scheme.
kafka:    as default, with the journal on Kafka.
worker:   as kafka, with the skills on a Kafka worker.
"""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, cast

import w9

import phaseline
from phaseline import Context, skill

STEPS = [f"step{number}" for number in range(w9.STEPS)]


def definition(skill_id: str, **config: Any) -> dict[str, Any]:
    chain = {"skillId": skill_id, "inputKey": "payload", "outputKey": "payload", **config}
    return {
        "definitionId": "w9",
        "phases": [{"phaseId": f"phase{first // 3}", "activities": STEPS[first : first + 3]} for first in (0, 3, 6)],
        "activities": [{"activityId": name, "config": chain} for name in STEPS],
    }


@skill("default")
async def step(ctx: Context) -> w9.Payload:
    return await w9.step(ctx.input)


@skill("files")
async def step_with_files(ctx: Context) -> w9.Payload:
    payload = await w9.step(ctx.input)
    if payload["step"] > 1:
        await ctx.vfs.read(f"/work/{payload['step'] - 1}")
    await ctx.vfs.write(f"/work/{payload['step']}", (payload["text"] * 7)[:1024])
    return payload


def arrange(stack: contextlib.AsyncExitStack, directory: Path, variant: str) -> tuple[Any, dict[str, Any]]:
    """An `Orchestrator` or a `Client`, and the definition to give it."""
    if variant in ("default", "files"):
        return phaseline.Orchestrator(directory, skills=[step, step_with_files]), definition(variant)
    from phaseline_servers import Servers, routed  # Not at the top, where it would count as a cold start.

    servers = stack.enter_context(Servers(__file__))
    if variant in ("ws", "http"):
        client = phaseline.Client(servers.server(directory, servers.service(variant)))
        return client, definition("default", **routed("remote"))
    node = phaseline.Orchestrator(directory, skills=[step], **servers.cluster(with_worker=variant == "worker"))
    return node, definition("default", **routed("queue") if variant == "worker" else {})


@contextlib.asynccontextmanager
async def open_peer(directory: Path, variant: str) -> AsyncIterator[w9.RunFlow]:
    async with contextlib.AsyncExitStack() as stack:
        session, w9_definition = arrange(stack, directory, variant)
        await stack.enter_async_context(session)
        await session.submit(w9_definition)

        async def run(payload: w9.Payload) -> w9.Payload:
            flow = await session.start("w9", {"payload": payload})
            return cast(w9.Payload, await flow.result())

        if variant in ("kafka", "worker"):
            await w9.warm_up(run)
        yield run


if __name__ == "__main__":
    w9.main("phaseline", open_peer, ["default", "files", "ws", "http", "kafka", "worker"])
