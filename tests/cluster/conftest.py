"""Here the rig is a node in the test's own process, and `cluster` starts real processes beside it."""

import asyncio

import pytest
from cluster.harness import Cluster


@pytest.fixture
def mode():
    return "cluster"


@pytest.fixture
def cluster(rig, tmp_path, shared_servers):
    rig.serve()
    with Cluster(tmp_path, shared_servers.kafka, shared_servers.s3, rig.options["kafka"].topic_prefix, 2) as cluster:
        yield cluster


@pytest.fixture
def topics(cluster):
    return cluster.topics


@pytest.fixture
def start_worker(cluster):
    return lambda *arguments: asyncio.to_thread(cluster.worker, *arguments)
