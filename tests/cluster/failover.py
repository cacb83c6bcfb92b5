"""How soon flows move again after a node or a broker fails. Not part of the test suite, since it judges speed.

    PYTHONPATH=tests .venv/bin/python tests/cluster/failover.py [node | brokers killed | frozen]

500 flows take a local step and a worker's step in turn. A stall lasts from the failure until the last of the flows
that it stopped runs a skill again.
"""

import asyncio
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from cluster.harness import Cluster, acknowledged, agree, entries, local, queued
from cluster.records import eventually

from support.rig import phase
from support.servers import own_kafka, own_s3

FLOWS = 500
STEP = {"seconds": 5}
WATCH_S = 40
DEFINITION = {
    "definitionId": "loop",
    "phases": [phase("one", "a", "b", maxVisits=1000, next=[{"when": "true", "to": "one"}])],
    "activities": [local("a", **STEP), queued("b", params=STEP)],
}


async def stall_s(cluster, fail):
    """The longest that any flow waits for its next skill to start, from the failure or from its last skill's end."""
    with (cluster.folder / "runs").open() as runs:
        flow_ids = {line.split()[0] for line in runs}
        fail()
        began, longest_s = time.monotonic(), 0
        moved_at = dict.fromkeys(flow_ids, began)
        while (now := time.monotonic()) < began + WATCH_S:
            longest_s = max(longest_s, now - min(moved_at.values()))
            moved_at |= {line.split()[0]: now + STEP["seconds"] for line in runs}
            await asyncio.sleep(0.05)
    return longest_s


def start(client, flow_id):
    return acknowledged([client], lambda client: client.start("loop", flow_id=flow_id))


async def counted_once(flow):
    assert (await flow.cancel()).vars["total"] == len(await entries(flow, "execution_completed"))


async def measure(folder, s3, brokers, failure):
    with own_kafka(brokers) as kafka, Cluster(folder, kafka.address, s3.environment, partitions=6) as cluster:
        nodes, _ = [cluster.node(), cluster.node()], cluster.worker("--concurrency", FLOWS)
        await cluster.topics.has_members("activity", 2)
        async with nodes[0].client() as one, nodes[1].client() as other:
            await one.submit(DEFINITION)
            flows = await asyncio.gather(
                *(start((one, other)[number % 2], f"flow-{number}") for number in range(FLOWS))
            )
            await eventually(lambda: len(cluster.runs()) > 2 * FLOWS)
            stall = await stall_s(cluster, lambda: failure(nodes[0], kafka.brokers[0]))
            await asyncio.gather(*(counted_once(other.flow(flow.id)) for flow in flows))
        await eventually(lambda: agree(*(node for node in nodes if node.process.poll() is None)))
        return stall


async def main():
    cases = {
        "a node killed": (1, 15, lambda node, broker: node.kill()),
        "one of three brokers killed": (3, 20, lambda node, broker: broker.kill()),
        "one of three brokers frozen": (3, 20, lambda node, broker: broker.freeze()),
    }
    missed = False
    with own_s3() as s3:
        for name, (brokers, target_s, failure) in cases.items():
            if all(word in name for word in sys.argv[1:]):
                with TemporaryDirectory() as folder:
                    stall = await measure(Path(folder), s3, brokers, failure)
                print(f"{name}: every flow moved again within {stall:.1f} s; the target is {target_s} s", flush=True)
                missed |= stall > target_s
    return missed


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
