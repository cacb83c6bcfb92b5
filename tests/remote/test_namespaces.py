"""An orchestrator and an executor that share nothing of the network but one link."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys

import pytest

from support.processes import PHASELINE, Daemon, clean_environment, missing

NEAR, FAR = "192.0.2.1", "192.0.2.2"

CLIENT = """
import asyncio, json, sys
from phaseline import Client

async def main(url, definition):
    async with Client(url) as client:
        await client.submit(json.loads(definition))
        flow = await client.start("test", {"folder": "."}, files={"in": bytes(300_000)})
        state = await flow.wait(30)
        sizes = {file.path: len(await flow.read(file.path)) for file in await flow.files("/agents")}
        print(json.dumps([state.status, sizes]))

asyncio.run(main(*sys.argv[1:]))
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture
def namespaces():
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        missing("root and iproute2")
    near, far = (f"phaseline-{secrets.token_hex(4)}" for _ in range(2))
    with contextlib.ExitStack() as stack:
        for name in near, far:
            if subprocess.run(["ip", "netns", "add", name]).returncode:
                missing("the right to make network namespaces")
            stack.callback(ip, "netns", "delete", name)
        ip("-n", near, "link", "add", "name", "wire", "type", "veth", "peer", "name", "wire", "netns", far)
        for name, address in (near, NEAR), (far, FAR):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "wire")
            for device in "wire", "lo":
                ip("-n", name, "link", "set", "dev", device, "up")
        yield [["ip", "netns", "exec", name] for name in (near, far)]


def test_files_go_both_ways_between_two_namespaces(namespaces, site):
    near, far = namespaces
    token = {"PHASELINE_TOKEN": "admin"}
    env = token | {f"PHASELINE_SERVICES__{name}__SECRET": "shared" for name in ("FAR", "SOCKET")}
    command = [*far, *PHASELINE, "executor", "--host", FAR, "--skills", site.skills]
    with Daemon(site.folder, *command, env={"PHASELINE_SECRET": "shared"}) as executor:
        services = [f"--service=far={executor.url}", f"--service=socket={executor.url.replace('http', 'ws')}"]
        server = Daemon(site.folder, *near, *PHASELINE, "serve", "--host", "0.0.0.0", *services, env=env)
        url = env["PHASELINE_PUBLIC_URL"] = f"http://{NEAR}:{server.port}"
        activities = [site.task(name, {"skillId": "doubles"}, targetService=name) for name in ("far", "socket")]
        definition = json.dumps({"definitionId": "test", "activities": activities})
        with server:
            command = [*near, sys.executable, "-c", CLIENT, url, definition]
            output = subprocess.check_output(command, env=clean_environment(**token), timeout=60)
    assert json.loads(output) == ["completed", {"/agents/far/out": 600_000, "/agents/socket/out": 600_000}]
