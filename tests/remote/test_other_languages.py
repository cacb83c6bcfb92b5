"""The executors of docs/examples, against a real server."""

import shutil
import signal

import pytest

from phaseline import Client
from support.processes import ROOT, Daemon, Server, missing
from support.waiting import until

SOURCES = {"java": "Executor.java", "node": "executor.mjs"}
SECRET = "hush"


class Example(Daemon):
    def __init__(self, folder, program):
        super().__init__(folder, program, ROOT / "docs/examples" / SOURCES[program], env={"PHASELINE_SECRET": SECRET})
        self._command.remove("--port")

    def said(self, flow_id):
        return [line.split()[-1] for line in self.log.splitlines() if line.startswith(f"{flow_id}: ")]


@pytest.fixture(scope="module", params=SOURCES)
def executor(request, tmp_path_factory):
    if not shutil.which(request.param):
        missing(request.param)
    with Example(tmp_path_factory.mktemp(request.param), request.param) as example:
        yield example


@pytest.fixture(scope="module")
def server(executor):
    services = [f"--service={name}={executor.url}" for name in ("example", "locked")]
    secrets = {"PHASELINE_SERVICES__EXAMPLE__SECRET": SECRET, "PHASELINE_SERVICES__LOCKED__SECRET": "wrong"}
    with Server(executor.folder, *services, env=secrets) as started:
        yield started


@pytest.fixture
async def client(server):
    async with Client(server.url) as opened:
        yield opened


async def start(client, skill_id, flow_input, files=(), **policy):
    config = {"agentConfig": {"executorType": "remote", "targetService": "example", **policy}}
    await client.submit({"definitionId": skill_id, "activities": [{"activityId": skill_id, "config": config}]})
    return await client.start(skill_id, flow_input, files=files)


async def until_accepted(flow):
    async def is_accepted():
        return any(entry.type == "attempt_accepted" for entry in await flow.history())

    await until(is_accepted)


async def test_a_quick_skill_reads_a_variable_and_a_file_and_writes_one(client):
    name, title = "a b+%字.txt", '"字" $1 \\ \t😀'
    flow_input = {"path": f"/inputs/{name}", "title": title, "unused": [{}, [], None, -1.5e-7, True, ""]}
    flow = await start(client, "count-words", flow_input, {name: "one two\n三\n"})
    assert await flow.result() == {"words": 3}
    assert (await flow.read("/agents/count-words/count.txt")).decode() == f"{title}: 3\n"


@pytest.mark.parametrize(
    ("skill_id", "flow_input", "service", "message"),
    [
        ("count-words", {"path": "/inputs/absent"}, "example", "gave 404"),
        ("count-down", {}, "example", "needs a whole number of seconds"),
        ("count-up", {}, "example", "there is no skill count-up"),
        ("count-down", {"seconds": 0}, "locked", "401"),
    ],
)
async def test_what_cannot_work_fails_at_the_first_attempt(client, executor, skill_id, flow_input, service, message):
    state = await (await start(client, skill_id, flow_input, targetService=service)).wait()
    assert (state.status, state.activities[0].attempt) == ("failed", 1)
    assert message in state.error.message
    assert service == "example" or executor.said(state.flow_id) == []


async def test_a_long_skill_lives_on_its_heartbeats_and_shows_progress(client):
    # Its progress comes only once a second, which alone would be too seldom.
    flow = await start(client, "count-down", {"seconds": 3}, heartbeatTimeout=900, retryCount=0)
    progress = [(event.message, event.data) async for event in flow.events() if event.status == "progress"]
    assert await flow.result() == {"seconds": 3}
    assert progress[-1] == ("1 to go", {"left": 1})


async def test_a_cancel_stops_the_skill(client, executor):
    flow = await start(client, "count-down", {"seconds": 600})
    await until_accepted(flow)
    await flow.cancel()
    await until(lambda: executor.said(flow.id) == ["started", "cancelled"])


async def test_an_accepted_attempt_outlives_the_orchestrator_and_runs_once(client, server, executor):
    flow = await start(client, "count-down", {"seconds": 2})
    await until_accepted(flow)
    assert server.kill() == -signal.SIGKILL
    assert executor.said(flow.id) in ([], ["started"])
    await until(lambda: "ended" in executor.said(flow.id))  # So its outcome finds nobody, and must be sent again.
    server.start()
    async with Client(server.url) as again:
        state = await again.flow(flow.id).wait()
    assert (state.output, state.activities[0].attempt) == ({"seconds": 2}, 1)
    assert executor.said(flow.id) == ["started", "ended"]
