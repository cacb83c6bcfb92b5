"""The skills that definition.json names. A skill is a function that takes a Context and returns JSON."""

import html

from phaseline import Context, skill


@skill("write-greeting")
async def write_greeting(ctx: Context) -> dict[str, str]:
    lines = [f"Hello, {ctx.input.get('name', 'world')}!"]
    # ctx.feedback holds the comment of every rejection so far, oldest first.
    lines += [f"P.S. {comment}" for comment in ctx.feedback]
    greeting = "\n".join(lines)
    await ctx.vfs.write("greeting.txt", greeting)  # A relative path is in this agent's home folder.
    return {"greeting": greeting}


@skill("make-page")
async def make_page(ctx: Context) -> dict[str, str]:
    greeting = await ctx.vfs.read_text("/agents/writer/greeting.txt")
    await ctx.vfs.write("index.html", f'<!doctype html>\n<meta charset="utf-8">\n<pre>{html.escape(greeting)}</pre>\n')
    ctx.say("The page is ready.")
    return {"page": "/agents/publisher/index.html"}
