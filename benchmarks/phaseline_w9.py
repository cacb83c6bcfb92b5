"""w9 on Phaseline: three phases of three steps, with default settings.

Variant "files" also has each step write a 1 KB file and read that of the step before. In "service" the skills
run in an HTTP service, in "kafka" the journal is on Kafka, and in "worker" the skills are on a Kafka worker too.
"""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, cast

import w9

from phaseline import Context, Orchestrator, skill

STEPS = [f"step{number}" for number in range(w9.STEPS)]
EXECUTOR_TYPES = {"service": "remote", "kafka": "local", "worker": "queue"}
"""Of the variants that need other processes."""
TARGET = "w9"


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


@contextlib.asynccontextmanager
async def open_peer(directory: Path, variant: str) -> AsyncIterator[w9.RunFlow]:
    async with contextlib.AsyncExitStack() as stack:
        connections, config = {}, {}
        if variant in EXECUTOR_TYPES:
            from phaseline_servers import start_servers  # Not at the top, where it would count as a cold start.

            connections = start_servers(stack.enter_context(contextlib.ExitStack()), variant, TARGET)
            if EXECUTOR_TYPES[variant] != "local":
                config = {"agentConfig": {"executorType": EXECUTOR_TYPES[variant], "targetService": TARGET}}
        engine = await stack.enter_async_context(Orchestrator(directory, skills=[step, step_with_files], **connections))
        await engine.submit(definition("files" if variant == "files" else "default", **config))

        async def run(payload: w9.Payload) -> w9.Payload:
            flow = await engine.start("w9", {"payload": payload})
            return cast(w9.Payload, await flow.result())

        if "kafka" in connections:
            await w9.warm_up(run)
        yield run


if __name__ == "__main__":
    w9.main("phaseline", open_peer, ["default", "files", *EXECUTOR_TYPES])
