"""What a node checks before it joins."""

import dataclasses
import shutil
import subprocess

import pytest
from cluster.harness import Cluster, queued

from phaseline import Invalid, Orchestrator, Unavailable
from support.processes import free_port, missing
from support.rig import human
from support.servers import own_kafka


async def test_a_new_journal_is_kept_for_ever_and_durably(rig, topics, caplog):
    await rig.open()
    settings = await topics.settings("journal")
    assert (settings["cleanup.policy"], settings["unclean.leader.election.enable"]) == ("compact", "false")
    assert settings["flush.messages"] == "1" or settings["min.insync.replicas"] == "2"
    assert "journal" not in "".join(each.message for each in caplog.records if each.name == "phaseline")


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({}, "would delete history, with cleanup.policy=delete and retention.ms="),
        ({"cleanup.policy": "compact,delete", "retention.ms": "-1", "retention.bytes": "9999"}, "retention.bytes=9999"),
        ({"cleanup.policy": "compact", "max.message.bytes": "100000"}, "max.message.bytes"),
    ],
)
async def test_a_journal_topic_that_would_lose_history_is_refused(rig, topics, settings, told):
    await topics.create("journal", settings)
    with pytest.raises(Unavailable, match=told):
        await rig.open()
    assert await topics.read("journal") == []


async def test_a_journal_topic_that_is_less_safe_is_warned_of(rig, topics, caplog):
    await topics.create("journal", {"retention.ms": "-1", "unclean.leader.election.enable": "true"})
    await (await rig.start(activities=[human("ok")])).respond("approve")
    for warning in ("is neither replicated nor synced", "is not compacted", "allows unclean leader elections"):
        assert f"{topics.prefix}.journal {warning}" in caplog.text


async def test_the_replica_of_another_cluster_is_refused_and_kept(rig, tmp_path):
    flow, own = await rig.start(activities=[human("ok")]), rig.options["kafka"]
    await rig.close()
    other = {"servers": own.servers, "topic_prefix": f"{own.topic_prefix}-other", "partitions": 2}
    rig.options["kafka"] = dataclasses.replace(own, topic_prefix=other["topic_prefix"])
    for _ in ("while the other is empty", "once it has been founded"):
        with pytest.raises(Unavailable, match="replica of another cluster"):
            await rig.open()
        async with Orchestrator(tmp_path / "other", kafka=other, vfs=rig.options["vfs"]):
            pass
    rig.options["kafka"] = own
    assert (await (await rig.restart(flow)).state()).status == "paused"
    await rig.close()
    with pytest.raises(Invalid, match=r"holds replica\.db"):
        async with Orchestrator(rig.folder / "data"):
            pass


async def test_sasl_over_tls(tmp_path, shared_servers):
    if not shutil.which("openssl"):
        missing("openssl")
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-subj", "/CN=kafka"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key.pem", "-out", "cert.pem"),
        ],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    (tmp_path / "both.pem").write_text((tmp_path / "key.pem").read_text() + (tmp_path / "cert.pem").read_text())
    address = f"127.0.0.1:{free_port()}"
    listeners = f"PLAINTEXT://127.0.0.1:{{port}},SASL_SSL://{address}"
    properties = {
        "listeners": f"{listeners},CONTROLLER://127.0.0.1:{{controller_port}}",
        "advertised.listeners": listeners,
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": tmp_path / "both.pem",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            'org.apache.kafka.common.security.plain.PlainLoginModule required user_node="open-sesame";'
        ),
    }
    given = {"SECURITY_PROTOCOL": "SASL_SSL", "USERNAME": "node", "PASSWORD": "open-sesame", "CA_FILE": "cert.pem"}
    with own_kafka(properties=properties), Cluster(tmp_path, address, shared_servers.s3) as cluster:
        right = cluster.env = cluster.env | {f"PHASELINE_KAFKA__{name}": value for name, value in given.items()}
        cluster.worker()
        async with cluster.node().client() as client:
            await client.submit({"definitionId": "test", "activities": [queued("a")]})
            assert await (await client.start("test")).result() == 1
        for name, wrong in [("PASSWORD", "wrong-word"), ("CA_FILE", "")]:
            cluster.env = right | {f"PHASELINE_KAFKA__{name}": wrong}
            node = cluster.unstarted_node()
            with pytest.raises(AssertionError, match="check the credentials and certificates"):
                node.start()
            assert (node.process.wait(60), "wrong-word" in node.log, "Traceback" in node.log) == (1, False, False)
