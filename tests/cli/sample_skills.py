"""The skills.py of the projects that these tests run. They act on files in the working directory."""

import asyncio
import subprocess
import threading
from pathlib import Path

from phaseline import skill


@skill("note")
async def note(ctx):
    with Path("notes.log").open("a") as log:
        log.write("ran\n")
    await ctx.vfs.write("note.txt", "备注 " + "; ".join(ctx.feedback))
    return {"feedback": list(ctx.feedback)}


@skill("noisy")
async def noisy(ctx):
    print("printed by a skill")
    subprocess.run(["echo", "printed by its child"], check=True)
    ctx.progress("halfway", done=1)
    ctx.say("[bold]你好[/bold] \x1b[2J\x9b")
    return {"input": dict(ctx.input), "files": await ctx.vfs.list("/inputs")}


@skill("fragile")
def fragile(ctx):
    if not Path("mended").exists():
        raise ValueError(f"broke on attempt {ctx.attempt}")
    return "mended"


@skill("hang")
async def hang(ctx):
    if ctx.attempt == 1:
        ctx.say("hanging now")
        await asyncio.to_thread(threading.Event().wait)
    return "came back"


@skill("fail-on-cue")
async def fail_on_cue(ctx):
    await asyncio.to_thread(Path("cue").read_text)  # A FIFO, which blocks until the test writes to it.
    raise ValueError("the cue came")


@skill("end-on-cue")
async def end_on_cue(ctx):
    ctx.say("waiting for the cue")
    return [await asyncio.to_thread(Path("cue").read_text), ctx.attempt]


@skill("curious")
async def curious(ctx):
    answers = [await ctx.ask("Which name?"), await ctx.ask("How many?", {"type": "integer"}), await ctx.ask("More?")]
    return " ".join(f"{each['approved']}/{each['value']!r}/{each['comment']}" for each in answers)
