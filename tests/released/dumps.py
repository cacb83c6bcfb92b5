"""The journal topic as a list of records, each with its partition, key, headers and value as text."""

from aiokafka import AIOKafkaProducer, TopicPartition

from phaseline.bridge.kafka.clients import consumer, started
from phaseline.bridge.kafka.topics import open_topics


async def dump(config):
    records = []
    async with consumer(config) as reader:
        for number in range(config.partitions):
            partition = TopicPartition(config.topic("journal"), number)
            reader.assign([partition])
            reader.seek(partition, 0)
            end = (await reader.end_offsets([partition]))[partition]
            while await reader.position(partition) < end:
                records += (await reader.getmany(timeout_ms=250)).get(partition, ())
    return [
        {
            "partition": record.partition,
            "key": record.key.decode(),
            "headers": [[name, value.decode()] for name, value in record.headers],
            "value": record.value and record.value.decode(),
        }
        for record in records
    ]


async def load(config, records):
    async with open_topics(config) as topics:
        topic = await topics.journal()
    async with started(AIOKafkaProducer(**config.client_options(), enable_idempotence=True), config) as producer:
        sends = [
            await producer.send(
                topic.name,
                record["value"] and record["value"].encode(),
                record["key"].encode(),
                record["partition"],
                headers=[(name, value.encode()) for name, value in record["headers"]],
            )
            for record in records
        ]
        for send in sends:
            await send
