import shutil
import subprocess
import sys

from support.processes import missing

PROGRAM = """
import asyncio, os
from phaseline import Orchestrator, skill

@skill
async def step(ctx):
    os.access("/a-step-begins", os.F_OK)

async def main():
    async with Orchestrator(skills=[step]) as engine:
        activities = [{"activityId": f"s{n}", "config": {"skillId": "step"}} for n in range(9)]
        await engine.submit({"definitionId": "d", "activities": activities})
        await (await engine.start("d")).result()
        os.access("/a-step-begins", os.F_OK)

asyncio.run(main())
"""


def test_each_step_is_synced_before_the_next_begins(tmp_path):
    if not shutil.which("strace"):
        missing("strace")
    trace = ["strace", "-f", "-e", "trace=fsync,fdatasync,access,faccessat", "-o", "trace"]
    subprocess.run([*trace, sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True)
    between_steps = (tmp_path / "trace").read_text().split("/a-step-begins")[1:-1]
    assert [calls.count("sync(") for calls in between_steps] == [1] * 9
