"""`kill -9` of a real server."""

import asyncio

import pytest

from phaseline import Client
from support.processes import Server
from support.rig import phase, task
from support.waiting import until

SKILLS = """
import asyncio
from pathlib import Path
from phaseline import skill

@skill("work")
async def work(ctx):
    with open("calls.log", "a") as log:
        print(ctx.flow_id, ctx.activity_id, file=log)
    await ctx.vfs.write("large", ctx.activity_id * 10_000)
    while ctx.params.get("hold") and not Path("release").exists():
        await asyncio.sleep(0.01)
    return ctx.attempt
"""


@pytest.fixture
def server(tmp_path):
    (tmp_path / "skills.py").write_text(SKILLS)
    with Server(tmp_path, "--skills", "skills.py") as server:
        yield server


def calls(server):
    log = server.folder / "calls.log"
    return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []


async def crash(server):
    server.kill()
    await asyncio.to_thread(server.start)


async def test_killed_while_running_and_while_paused_it_goes_on(server):
    definition = {
        "definitionId": "d",
        "phases": [phase("one", "a", "b", exitHumanActivityId="ok"), phase("two", "c")],
        "activities": [task(name, skillId="work", params={"hold": name == "b"}) for name in "abc"],
    }
    async with Client(server.url) as client:
        await client.submit(definition)
        flow = await client.start("d")
        seen = []

        async def follow():
            async for event in flow.events():
                seen.append(event)

        following = asyncio.create_task(follow())
        await until(lambda: (flow.id, "b") in calls(server) and seen)
        await crash(server)
        assert [file.path for file in await flow.files()] == ["/agents/a/large"]
        (server.folder / "release").touch()
        paused = await flow.wait()
        await crash(server)
        assert await flow.state() == paused
        await flow.respond("approve", request=paused.requests[0])
        await following
        assert seen == [event async for event in flow.events()]
        assert [name for _, name in calls(server)] == ["a", "b", "b", "c"]
        assert await flow.read("/agents/b/large") == b"b" * 10_000
    assert server.stop() == 0


async def test_killed_under_load_no_flow_is_lost_and_nothing_completed_runs_again(server):
    names = [f"s{n}" for n in range(20)]
    async with Client(server.url) as client:
        await client.submit({"definitionId": "d", "activities": [task(name, skillId="work") for name in names]})
        flows = await asyncio.gather(*(client.start("d") for _ in range(40)))
        for progress in (200, 400, 600):
            await until(lambda: len(calls(server)) >= progress)  # noqa: B023
            await crash(server)
        for flow in flows:
            assert (await flow.wait()).status == "completed"
            history = await flow.history()
            assert [each.activityId for each in history if each.type == "execution_completed"] == names
            ran = [name for flow_id, name in calls(server) if flow_id == flow.id]
            assert ran == sorted(ran, key=names.index)
            assert len(ran) <= len(names) + sum(each.type == "attempt_failed" for each in history)
