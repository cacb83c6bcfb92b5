"""The commands that join a cluster. How a cluster behaves is in tests/cluster."""

import secrets
import signal
import subprocess

import pytest

from support.processes import PHASELINE, Server, clean_environment

ON_A_QUEUE = {
    "activities": [
        {"activityId": "note", "config": {"agentConfig": {"executorType": "queue", "targetService": "notes"}}}
    ]
}


@pytest.fixture
def nowhere(closed_port):
    return f"127.0.0.1:{closed_port}"


def test_a_node_and_a_worker_share_a_settings_file(here, shared_servers):
    project, prefix = here.define(ON_A_QUEUE), f"cli-{secrets.token_hex(4)}"
    settings = f'vfs = "blobs"\n[kafka]\nservers = "{shared_servers.kafka}"\npartitions = 2\ntopic_prefix = "{prefix}"'
    (here.folder / "phaseline.toml").write_text(settings)
    command = [*PHASELINE, "executor", "--queue", "notes", "--skills", f"{project}/skills.py"]
    with (
        Server(here.folder, "--definitions", project) as node,
        subprocess.Popen(command, cwd=here.folder, env=clean_environment(), stdout=subprocess.PIPE) as worker,
    ):
        try:
            assert worker.stdout.readline().decode() == f"Phaseline is taking tasks from {prefix}.tasks.notes\n"
            flow = here.run("start", project, "--url", node.url).stdout.strip()
            here.run("show", flow, "--wait", "--url", node.url)
            assert here.run("files", flow, "agents/note/note.txt", "--url", node.url).stdout == "备注 "
            worker.terminate()
            assert (worker.wait(60), node.stop(signal.SIGTERM)) == (0, 0)
        finally:
            worker.kill()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--queue", "a", "--port", "0"], "--queue does not go with --port"),
        (["--queue", "a", "--tls-cert", "a.pem"], "--queue does not go with --port"),
        (["--queue", "a/b"], '--queue: "a/b" may hold only'),
        (["--topic-prefix", "p", "--port", "0"], "needs --queue"),
        ([], "--queue NAME to take tasks from it, or --port N"),
    ],
)
def test_an_executor_is_a_worker_or_a_service(here, nowhere, flags, message):
    assert message in here.run("executor", *flags, env={"PHASELINE_KAFKA": nowhere}, code=2).stderr


@pytest.mark.parametrize("words", [["executor", "--queue", "a"], ["serve", "--port", "0", "--vfs", "blobs"]])
def test_an_unreachable_broker_is_named_and_the_password_is_not(here, nowhere, words):
    words = [*words, "--skills", f"{here.define({})}/skills.py"]
    assert "servers are not set" in here.run(*words, "--topic-prefix", "p", code=2).stderr
    settings = {"SECURITY_PROTOCOL": "SASL_PLAINTEXT", "USERNAME": "me", "PASSWORD": "hush"}
    variables = {f"PHASELINE_KAFKA__{name}": value for name, value in settings.items()}
    refusal = here.run(*words, "--kafka", nowhere, env=variables, code=1).stderr
    assert f"cannot reach Kafka at {nowhere}" in refusal
    assert "hush" not in refusal


def test_a_node_without_a_shared_blob_store_is_wrong_usage(here, nowhere):
    assert "name one with --vfs" in here.run("serve", "--port", "0", "--kafka", nowhere, code=2).stderr


def test_run_and_demo_say_that_they_do_not_use_kafka(here, nowhere):
    project = here.define({"activities": [{"activityId": "note"}]})
    for words in (["run", project], ["demo", "--yes"]):
        warning = here.run(*words, env={"PHASELINE_KAFKA": nowhere}).stderr
        assert f"Kafka is set, but `{words[0]}` does not use it" in warning
