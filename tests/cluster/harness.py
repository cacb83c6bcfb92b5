"""A cluster of real processes in one folder."""

import asyncio
import contextlib
import json
import secrets
import sqlite3
from pathlib import Path
from typing import NamedTuple

import aiohttp
from cluster.records import Topics

from phaseline import Client, Unavailable
from support.processes import Server, Worker
from support.rig import BUCKET, task

SKILLS = Path(__file__).with_name("cluster_skills.py")


def local(activity_id, skill_id="count", **params):
    return task(activity_id, skillId=skill_id, outputKey="total", params=params)


def queued(activity_id, skill_id="count", **keys):
    config = {name: keys.pop(name) for name in ("effect", "inputKey", "outputKey", "params") if name in keys}
    policy = {"executorType": "queue", "targetService": "work", **keys}
    return task(activity_id, skillId=skill_id, agent_config=policy, **{"outputKey": "total"} | config)


async def acknowledged(clients, action):
    """The reply of the first node that gives one. What has been acknowledged is never sent again."""
    for _ in range(400):
        try:
            return await action(clients[0])
        except (Unavailable, TimeoutError) as error:
            if isinstance(error, Unavailable):
                clients.reverse()
            await asyncio.sleep(0.5)
    raise AssertionError("no node answered")


async def entries(flow, kind):
    return [each for each in await flow.history() if each.type == kind]


async def events_of(flow):
    return [event async for event in flow.events()]


class Run(NamedTuple):
    flow_id: str
    activity_id: str
    attempt: int
    pid: int


class Node(Server):
    def __init__(self, folder, *arguments, env):
        self.data_dir = folder / f"node-{secrets.token_hex(3)}"
        super().__init__(folder, "--data-dir", self.data_dir, *arguments, env=env)

    def client(self):
        return Client(self.url)

    async def status(self, method, path, **options):
        async with aiohttp.request(method, self.url + path, **options) as response:
            return response.status

    async def is_ready(self):
        return await self.status("GET", "/readyz") == 200

    async def frames(self, path, count=None, after=None):
        """The first `count` messages of a stream, or all. The opening one, with only an id, is left out on resuming."""
        found, fields = [], {}
        async with aiohttp.request("GET", self.url + path, headers=after and {"Last-Event-ID": after}) as response:
            assert response.status == 200
            async for line in response.content:
                name, _, value = line.decode().rstrip("\n").partition(": ")
                if value:
                    fields[name] = json.loads(value) if name == "data" else value
                    continue
                if "data" in fields or ("id" in fields and not after):
                    found.append(fields)
                if len(found) == count:
                    break
                fields = {}
        return found

    def replica(self):
        """All that its replica holds, but for what depends on the order in which partitions were read."""
        queries = [
            "SELECT id, last_seq, commit_id, part, record_offset, body FROM commits JOIN streams ON stream = key",
            "SELECT id, definition_id, version, created_ms, status, phase_id FROM flows",
            "SELECT id, status, created_ms FROM requests",
            "SELECT id, version, digest FROM definitions",
            "SELECT id, runners, due_ms FROM attention JOIN streams ON stream = key",
            "SELECT id FROM streams WHERE purged",
        ]
        with contextlib.closing(sqlite3.connect(self.data_dir / "replica.db")) as db:
            return [db.execute(f"{query} ORDER BY 1{', 2' * (',' in query)}").fetchall() for query in queries]


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, address, s3_environment, prefix=None, partitions=4):
        super().__init__()
        self.folder = folder
        self.topics = Topics(address, prefix or f"test-{secrets.token_hex(6)}")
        self.vfs = f"s3://{BUCKET}/{self.topics.prefix}"
        self.env = s3_environment | {"PHASELINE_KAFKA__PARTITIONS": str(partitions), "TMPDIR": str(folder)}
        (folder / "runs").touch()

    def unstarted_node(self):
        kafka = ["--kafka", self.topics.address, "--topic-prefix", self.topics.prefix]
        return Node(self.folder, *kafka, "--vfs", self.vfs, "--skills", SKILLS, env=self.env)

    def node(self):
        return self.enter_context(self.unstarted_node())

    def worker(self, *arguments):
        queue = self.topics.address, self.topics.prefix, "work"
        return self.enter_context(Worker(self.folder, *queue, "--skills", SKILLS, *arguments, env=self.env))

    def runs(self, flow=None):
        lines = (self.folder / "runs").read_text().split("\n")[:-1]
        runs = (Run(flow_id, name, int(attempt), int(pid)) for flow_id, name, attempt, pid in map(str.split, lines))
        return [run for run in runs if flow is None or run.flow_id == flow.id]

    def release(self):
        (self.folder / "release").touch()


async def agree(*nodes):
    """Whether the nodes have caught up and hold the same."""
    if not all([await node.is_ready() for node in nodes]):
        return False
    first, *others = [node.replica() for node in nodes]
    return all(other == first for other in others)
