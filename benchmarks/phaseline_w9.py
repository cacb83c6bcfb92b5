"""w9 on Phaseline: three phases of three steps, embedded, with default settings.

Variant "files" also has each step write a 1 KB file and read that of the step before.
"""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, cast

import w9

from phaseline import Context, Orchestrator, skill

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


@contextlib.asynccontextmanager
async def open_peer(directory: Path, variant: str) -> AsyncIterator[w9.RunFlow]:
    async with Orchestrator(directory, skills=[step, step_with_files]) as engine:
        await engine.submit(definition(variant))

        async def run(payload: w9.Payload) -> w9.Payload:
            flow = await engine.start("w9", {"payload": payload})
            return cast(w9.Payload, await flow.result())

        yield run


if __name__ == "__main__":
    w9.main("phaseline", open_peer, ["default", "files"])
