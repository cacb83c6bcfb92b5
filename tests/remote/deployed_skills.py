"""Skills that leave a trace of each run, and that end only when the test lets them."""

import asyncio
import time
from pathlib import Path

from phaseline import NonRetryable, skill

HALF = b"half" * 50_000


def begin(ctx):
    with Path(ctx.input["folder"], "runs").open("a") as runs:
        print(ctx.flow_id, ctx.activity_id, ctx.attempt, file=runs)


def is_held(ctx):
    return not (ctx.cancelled or Path(ctx.input["folder"], "release").exists())


@skill("quick")
async def quick(ctx):
    begin(ctx)
    await asyncio.sleep(ctx.input.get("seconds", 0))
    return ctx.attempt


@skill("fails")
async def fails(ctx):
    begin(ctx)
    raise (NonRetryable if ctx.input.get("final") else OSError)(f"try {ctx.attempt}")


@skill("held")
async def held(ctx):
    """It is held with half of a file written."""
    with ctx.fs.open("out", "wb") as out:
        out.write(HALF)
        out.flush()
        await ctx.vfs.write(f"attempt{ctx.attempt}", HALF)
        begin(ctx)
        while is_held(ctx):
            await asyncio.sleep(0.01)
        out.write(HALF)
    return ctx.attempt


def block(ctx):
    begin(ctx)
    while is_held(ctx):
        time.sleep(0.01)
    return ctx.attempt


@skill("plain")
def plain(ctx):
    return block(ctx)


@skill("writes")
def writes(ctx):
    ctx.fs.pipe("out", HALF)
    return block(ctx)


@skill("blocks")
async def blocks(ctx):
    return block(ctx)


@skill("doubles")
async def doubles(ctx):
    await ctx.vfs.write("out", 2 * await ctx.vfs.read("/inputs/in"))


@skill("survey")
async def survey(ctx):
    await ctx.vfs.write("out", ctx.activity_id)
    return len(await ctx.vfs.list("/"))


@skill("variables")
async def variables(ctx):
    return [sorted(ctx.vars), ctx.vars["small"], len(ctx.vars["large"]), ctx.vars.get("absent")]
