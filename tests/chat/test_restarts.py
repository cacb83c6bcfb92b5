"""A real server that dies in mid-stream, and a command that meets a refusal."""

import asyncio
import json
import subprocess

import pytest

from phaseline import Client
from support.processes import PHASELINE, Server, clean_environment
from support.rig import human, task, wait

SKILLS = """
from phaseline import skill

@skill("tell")
async def tell(ctx):
    ctx.say(ctx.activity_id)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "skills.py").write_text(SKILLS)
    return tmp_path


async def test_a_stream_goes_on_across_a_kill_though_its_reply_has_changed(folder):
    tell = [task(each, skillId="tell") for each in ("Checked.", "Working.")]
    activities = [human("ok", when="userInput == 'ask'"), *tell, wait("later", signal="go")]
    with Server(folder, "--skills", "skills.py") as server:
        async with Client(server.url) as client:
            await client.submit({"definitionId": "d", "activities": activities})
            agent = client.as_agent("d")
            talk = agent.conversation()
            earlier = await agent.run("ask", talk)
            stream = agent.stream("work", talk)
            before = [await anext(stream) for _ in range(2)]
            # This puts the earlier flow's end before the texts that have been told.
            await client.flow(earlier.flow_id).cancel()
            server.kill()
            await asyncio.to_thread(server.start)
            await client.flow(before[0].flow_id).signal("go", "Done.")
            text = "".join(each.text for each in [*before, *[each async for each in stream]])
    assert text.split("\n\n") == ["Checked.", "Working.", f"The flow {earlier.flow_id} was cancelled.", "Done."]


def test_the_command_goes_on_after_a_refused_line(folder):
    schema = {"properties": {"userInput": {"maxLength": 3}}}
    definition = {"definitionId": "d", "inputSchema": schema, "activities": [human("ok"), task("tell")]}
    (folder / "d.json").write_text(json.dumps(definition))
    command, lines = [*PHASELINE, "chat", "d.json", "--skills", "skills.py"], "hi\nmuch too long\nyes\n"
    done = subprocess.run(command, input=lines, cwd=folder, env=clean_environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout, "too long" in done.stderr) == (0, "ok (yes or no)\ntell\n", True)
