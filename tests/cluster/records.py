"""Kafka as an operator or another program sees it: through plain aiokafka, and none of our code."""

import asyncio
import contextlib
import inspect
import json
import time

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType


async def eventually(condition, timeout_s=90):
    """As `until`, for conditions that are costly to check or slow to come."""
    deadline = time.monotonic() + timeout_s
    while not (value := await found if inspect.isawaitable(found := condition()) else found):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {inspect.getsource(condition)}"
        await asyncio.sleep(0.1)
    return value


class Topics:
    """The topics of one prefix."""

    def __init__(self, address, prefix):
        self.address = address
        self.prefix = prefix

    async def produce(self, name, *values, key=b"any", partition=None, **options):
        """A value that is not bytes or None goes as JSON."""
        async with AIOKafkaProducer(bootstrap_servers=self.address, **options) as producer:
            for value in values:
                data = value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
                await producer.send_and_wait(f"{self.prefix}.{name}", data, key, partition)

    async def read(self, name):
        """Every record that a topic holds now, partition by partition."""
        topic, records = f"{self.prefix}.{name}", []
        async with self.admin() as admin:
            (found,) = await admin.describe_topics([topic])
        partitions = [TopicPartition(topic, number) for number in range(len(found["partitions"]))]
        if not partitions:
            return []
        options = {"auto_offset_reset": "earliest", "fetch_max_wait_ms": 20}
        async with AIOKafkaConsumer(bootstrap_servers=self.address, **options) as consumer:
            consumer.assign(partitions)
            for partition, end in (await consumer.end_offsets(partitions)).items():
                while await consumer.position(partition) < end:
                    records += (await consumer.getmany(partition, timeout_ms=100)).get(partition, [])
        return records

    async def create(self, name, settings=None, partitions=2):
        topic = f"{self.prefix}.{name}"
        async with self.admin() as admin:
            response = await admin.create_topics([NewTopic(topic, partitions, 1, topic_configs=settings)])
            assert response.topic_errors[0][1] == 0

            async def has_leaders():
                (found,) = await admin.describe_topics([topic])
                return found["partitions"] and all(each["leader"] >= 0 for each in found["partitions"])

            await eventually(has_leaders)

    async def delete(self):
        """Each client that starts reads the list of all topics, so those that tests left would slow the later ones."""
        async with self.admin() as admin:
            if ours := [name for name in await admin.list_topics() if name.startswith(f"{self.prefix}.")]:
                await admin.delete_topics(ours)

    async def settings(self, name):
        async with self.admin() as admin:
            resource = ConfigResource(ConfigResourceType.TOPIC, f"{self.prefix}.{name}")
            (response,) = await admin.describe_configs([resource])
        return {entry[0]: entry[1] for entry in response.resources[0][4]}

    async def members(self, name):
        """The ids of those in a topic's consumer group, or none while it rebalances."""
        async with self.admin() as admin:
            (response,) = await admin.describe_consumer_groups([f"{self.prefix}.{name}"])
        _, _, state, _, _, members, *_ = response.groups[0]
        return sorted(member[0] for member in members) if state == "Stable" else []

    async def has_members(self, name, count):
        async def is_so():
            return len(await self.members(name)) == count

        await eventually(is_so)

    async def is_consumed(self, name):
        """Whether a topic's consumer group has committed all its offsets."""
        ends = {record.partition: record.offset + 1 for record in await self.read(name)}
        async with self.admin() as admin:
            offsets = await admin.list_consumer_group_offsets(f"{self.prefix}.{name}")
        committed = {partition.partition: each.offset for partition, each in offsets.items()}
        return all(committed.get(partition) == end for partition, end in ends.items())

    @contextlib.asynccontextmanager
    async def admin(self):
        admin = AIOKafkaAdminClient(bootstrap_servers=self.address)
        try:
            await admin.start()
            yield admin
        finally:
            await admin.close()
