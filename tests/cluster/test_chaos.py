"""A short chaos run, and that its checker can fail."""

import random
from dataclasses import replace

from cluster.chaos import Told, differences, embedded
from cluster.harness import SKILLS, Node


async def test_kills_under_load_lose_nothing_and_the_checker_would_see_it(tmp_path):
    with Node(tmp_path, "--skills", SKILLS, env={}) as node:
        [told, *_], _, found = await embedded(node, 3, random.Random(1))
        assert found == []
        async with node.client() as client:
            for claim, complaint in [
                (Told("never"), "its start is lost"),
                (replace(told, seq=told.seq + 1), "events"),
                (replace(told, answers=told.answers | {"another": "approve"}), "answers"),
                (replace(told, signals=[]), "signals"),
                (replace(told, events=told.events[::-1]), "history"),
            ]:
                [difference] = await differences(client, claim)
                assert complaint in difference
            flow = client.flow(told.flow_id)
            await flow.rollback("two")  # A result that no client was told of, as one counted twice would be.
            await flow.signal("go", "again")
            await flow.result()
            assert any("results" in each for each in await differences(client, told))
