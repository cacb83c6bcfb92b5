"""A tool set for real processes. Each call leaves a line in `calls`, in the process's folder."""

import time
from pathlib import Path

from phaseline import Context, tool, toolset


def note(line):
    with Path("calls").open("a") as calls:
        print(line, file=calls)


@toolset("Till")
class Till:
    @tool("Take money", effect="ONCE")
    async def charge(self, ctx: Context, amount: int) -> str:
        note(f"charge {amount}")
        await ctx.vfs.write("receipt", "r" * 10_000)
        return "charged"

    @tool("Wait until the file `release` exists")
    def deliver(self) -> str:
        note("deliver")
        while not Path("release").exists():
            time.sleep(0.02)
        return "delivered"
