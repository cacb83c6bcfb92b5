"""Attempts that Kafka workers run.

The node whose commit began an attempt gets its task into Kafka. If that node dies before a pickup is recorded, the
flow's owner sends the task again. From pickup on, the owner watches the worker.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from phaseline.bridge.kafka.clients import AGAIN_S, Sender, partition_of
from phaseline.bridge.kafka.config import MAX_RECORD_BYTES, KafkaConfig, KafkaTrouble
from phaseline.bridge.kafka.live import CANCEL, Live
from phaseline.bridge.kafka.topics import Topic, open_topics
from phaseline.bridge.limits import Limits
from phaseline.bridge.outcomes import Failure
from phaseline.bridge.tasks import Tasks
from phaseline.bridge.values import Json
from phaseline.orchestrator.core.flow import commands
from phaseline.orchestrator.core.flow.parts import Execution
from phaseline.orchestrator.core.flow.state import Flow
from phaseline.orchestrator.runtime.cluster.members import Members
from phaseline.orchestrator.runtime.commit_loop import CommitLoop
from phaseline.orchestrator.runtime.remote.desks import Standing
from phaseline.orchestrator.runtime.remote.errands import attempt_message
from phaseline.orchestrator.runtime.remote.tokens import Token, blob_grant
from phaseline.vfs.store import BlobStore

logger = logging.getLogger("phaseline")

_RUSH = 4
_RUN = 16


@dataclass
class _Watch:
    token: Token
    was_sent: bool = False
    patience_ms: int | None = None
    """Set from pickup on."""
    heard_at: float = field(default_factory=time.monotonic)


class Queues:
    def __init__(
        self,
        config: KafkaConfig,
        sender: Sender,
        live: Live,
        members: Members,
        flows: CommitLoop[Flow],
        blobs: BlobStore,
        limits: Limits,
        public_url: Callable[[], asyncio.Future[str]],
    ) -> None:
        self.tasks = Tasks()
        self._config = config
        self._sender = sender
        self._live = live
        self._members = members
        self._flows = flows
        self._blobs = blobs
        self._limits = limits
        self._public_url = public_url
        self._turn: float = random.randrange(256)
        self._sending = 0
        self._topics: dict[str, asyncio.Task[Topic]] = {}
        self._watches: dict[str, dict[int, _Watch]] = {}

    def look_after(self, flow: Flow, executions: list[Execution], first_new_seq: int) -> bool:
        """Whether the flow should stay in memory."""
        before, now = self._watches.pop(flow.id, {}), {}
        is_owner = bool(executions) and self._members.owns(flow.id)
        for execution in executions:
            attempt_id = execution.attempt_id
            watch = now[attempt_id] = before.get(attempt_id) or _Watch(Token.issue(flow, str(attempt_id)))
            is_orphan = is_owner and self._members.is_gone(execution.runner)
            if execution.endpoint is None:
                if attempt_id >= first_new_seq or (is_orphan and not watch.was_sent):
                    watch.was_sent = True
                    self.tasks.spawn(self._send(watch.token, Standing.of(flow, execution), is_repeat=is_orphan))
            elif is_orphan:
                self._flows.tell(flow.id, commands.Lose([attempt_id]))
            elif watch.patience_ms is None:
                watch.patience_ms = flow.activity_of(execution).policy.heartbeat_timeout_ms
                watch.heard_at = time.monotonic()
        for attempt_id in (before.keys() - now.keys()) & flow.superseded.keys():
            self._live.post(CANCEL, str(before[attempt_id].token))
        if is_owner:
            self._watches[flow.id] = now
        return is_owner

    def heard(self, token: Token) -> None:
        if watch := self._watches.get(token.flow_id, {}).get(token.attempt_id):
            watch.heard_at = time.monotonic()

    def fail_the_silent(self, deaf_until: float) -> None:
        """`deaf_until` is the last moment at which this node may have missed a heartbeat."""
        now = time.monotonic()
        for watch in [watch for watches in self._watches.values() for watch in watches.values()]:
            if watch.patience_ms and now - max(watch.heard_at, deaf_until) > watch.patience_ms / 1000:
                watch.heard_at = now
                failure = Failure(f"its worker sent no heartbeat for {watch.patience_ms} ms")
                self._flows.tell(watch.token.flow_id, commands.Fail(watch.token.attempt_id, failure, "broken"))

    async def pointer_if_large(self, flow: Flow, token: Token, message: dict[str, Json]) -> dict[str, Json]:
        data = msgspec.json.encode(message)
        if len(data) < MAX_RECORD_BYTES:
            return message
        digest = await asyncio.to_thread(self._blobs.patient().put, data)
        url = await self.blob_url(flow, token, digest, len(data))
        return {"token": str(token), "pointer": {"digest": digest, "url": url}}

    async def blob_url(self, flow: Flow, token: Token, digest: str, size: int) -> str:
        """Where an attempt may fetch a blob that is in none of its flow's trees."""
        public_url = await asyncio.shield(self._public_url())
        return f"{public_url}{token.path}/blobs/{digest}?grant={blob_grant(flow, digest, size)}"

    async def _send(self, token: Token, standing: Standing, *, is_repeat: bool) -> None:
        activity = standing.activity
        policy, public_url = activity.policy, await asyncio.shield(self._public_url())
        message = attempt_message(token, standing, public_url, policy.heartbeat_timeout_ms, self._limits)
        message |= {
            "claim": is_repeat or activity.effect == "ONCE",
            "timeoutMs": policy.timeout_ms,
            "queuedAt": time.time_ns() // 1_000_000,
            "partition": partition_of(token.flow_id, self._members.partitions),
        }
        queue = policy.service or ""
        if queue not in self._topics:
            self._topics[queue] = self.tasks.spawn(self._create(queue))
        topic = await asyncio.shield(self._topics[queue])
        try:
            value = msgspec.json.encode(await self.pointer_if_large(standing.flow, token, message))
        except OSError as error:
            self._flows.tell(token.flow_id, commands.Fail(token.attempt_id, Failure(str(error)), "refused"))
            return
        # Tasks go round the partitions, so that even one flow's items reach all the workers. In a rush they go round
        # in runs, since a syncing broker pays for each partition that a request touches.
        self._turn += 1 if self._sending < _RUSH else 1 / _RUN
        self._sending += 1
        try:
            await self._sender.insist(topic.name, int(self._turn) % topic.partitions, lambda: token.flow_id, value)
        finally:
            self._sending -= 1

    async def _create(self, queue: str) -> Topic:
        while True:
            try:
                async with open_topics(self._config) as topics:
                    return await topics.tasks(queue, self._members.partitions)
            except KafkaTrouble as trouble:
                logger.warning("%s; trying again", trouble)
                await asyncio.sleep(4 * AGAIN_S)
