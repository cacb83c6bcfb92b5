"""Real executors and servers, and a service whose every answer the test chooses."""

import asyncio
import contextlib
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from support.processes import Executor, Server, free_port
from support.rig import task
from support.waiting import until


class Site:
    """Starts processes and flows in one folder. The flows use `deployed_skills.py` on the service "far"."""

    skills = Path(__file__).with_name("deployed_skills.py")

    def __init__(self, folder, stack):
        self.folder = folder
        self._stack = stack
        (folder / "runs").touch()

    def executor(self, *arguments, **env):
        env["TMPDIR"] = str(self.folder)  # One that is killed cannot tidy up.
        return self._stack.enter_context(Executor(self.folder, "--skills", self.skills, *arguments, env=env))

    def server(self, *urls, **others):
        services = [*(("far", url) for url in urls), *others.items()]
        return self._stack.enter_context(Server(self.folder, *(f"--service={name}={url}" for name, url in services)))

    @staticmethod
    def task(activity_id, config=None, **policy):
        policy = {"executorType": "remote", "targetService": "far"} | policy
        return task(activity_id, agent_config=policy, **config or {})

    async def start(self, session, *activities, files=(), **input):
        await session.submit({"definitionId": "test", "activities": list(activities)})
        return await session.start("test", {"folder": str(self.folder), **input}, files=files)

    def runs(self, flow=None):
        """The activity and attempt of each run of a skill."""
        lines = map(str.split, (self.folder / "runs").read_text().splitlines())
        return [(activity, int(attempt)) for flow_id, activity, attempt in lines if not flow or flow_id == flow.id]

    def release(self):
        (self.folder / "release").touch()

    @staticmethod
    async def entries(flow, kind, at_least=0):
        """The journal's events of one type, once there are so many."""

        async def found():
            entries = [each for each in await flow.history() if each.type == kind]
            return len(entries) >= at_least and [entries]

        return (await until(found))[0]


class Scripted:
    """A service that accepts every attempt, until `answer` or `answer_on_socket` is replaced."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.health = {"skills": ["work"]}
        self.attempts = []
        self.cancelled = []
        self._runner = None

    async def answer(self, request, attempt):
        return web.Response(status=202)

    async def answer_on_socket(self, request, socket, attempt):
        await socket.send_json({"token": attempt["token"], "accepted": True})

    def replies(self, *replies):
        """Each is a status or a JSON body. The last one repeats."""
        left = list(replies)

        async def answer(request, attempt):
            reply = left.pop(0) if len(left) > 1 else left[0]
            return web.Response(status=reply) if isinstance(reply, int) else web.json_response(reply)

        self.answer = answer

    async def attempt(self, number):
        await until(lambda: len(self.attempts) >= number)
        return self.attempts[number - 1]

    async def start(self):
        app = web.Application()
        app.router.add_get("/healthz", self._health)
        app.router.add_post("/v1/attempts", self._run)
        app.router.add_get("/v1/attempts", self._converse)
        app.router.add_delete("/v1/attempts/{token}", self._cancel)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def stop(self):
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()

    async def _health(self, request):
        return web.json_response(self.health)

    async def _run(self, request):
        self.attempts.append(attempt := await request.json())
        return await self.answer(request, attempt)

    async def _cancel(self, request):
        self.cancelled.append(request.match_info["token"])
        return web.Response(status=204)

    async def _converse(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for frame in socket:
            if attempt := frame.json().get("attempt"):
                self.attempts.append(attempt)
                await self.answer_on_socket(request, socket, attempt)
            elif token := frame.json().get("cancel"):
                self.cancelled.append(token)
        return socket


@pytest.fixture
def site(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(tmp_path, stack)


@pytest.fixture
async def scripted(rig):
    """It is the rig's service "far"."""
    service = Scripted()
    await service.start()
    rig.serve(far=service.url)
    yield service
    await service.stop()


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as http:
        yield http


@pytest.fixture
def send(http):
    """A request with an attempt's token to one of its URLs. The response's body has been read."""

    async def send(attempt, method, url, path="", headers=None, **options):
        headers = {"Authorization": f"Bearer {attempt['token']}"} | (headers or {})
        response = await http.request(method, attempt[f"{url}Url"] + path, headers=headers, **options)
        await response.read()
        return response

    return send


@pytest.fixture
def restart():
    """`kill -9` a process and start it again."""

    async def restart(daemon):
        daemon.kill()
        await asyncio.to_thread(daemon.start)

    return restart
