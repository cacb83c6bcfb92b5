"""The example in definitions/documents."""

import subprocess

import pytest

from phaseline import Orchestrator
from support.processes import PHASELINE, ROOT, clean_environment

EXAMPLE = ROOT / "definitions" / "documents"
SAMPLES = sorted((EXAMPLE / "samples").iterdir())
DIGEST = "/agents/write/digest.txt"


@pytest.fixture
def published(tmp_path):
    return tmp_path / "site" / "digest.txt"


@pytest.fixture
async def start(tmp_path, published):
    async with Orchestrator(tmp_path / "data", skills=[EXAMPLE / "skills.py"]) as engine:
        await engine.submit(EXAMPLE)
        yield lambda files, **input: engine.start(
            "documents", {"publishTo": str(published.parent)} | input, files=files
        )


async def approve(flow):
    state = await flow.wait()
    assert state.status == "paused", state.error
    await flow.respond("approve")
    await flow.result()


async def draft(flow):
    state = await flow.wait()
    assert state.status == "paused", state.error
    return (await flow.read(DIGEST)).decode()


async def tree(flow):
    return {file.path: file.digest for file in await flow.files()}


def test_it_runs_from_the_command_line(tmp_path):
    files = [f"--input-file={path}" for path in SAMPLES]
    command = [*PHASELINE, "run", EXAMPLE, *files, "--yes"]
    subprocess.run(command, cwd=tmp_path, env=clean_environment(), check=True, timeout=60)
    digest = (tmp_path / "published" / "digest.txt").read_text("utf-8")
    assert all(f"({path.name})" in digest for path in SAMPLES)


async def test_the_loop_removes_repeats_and_then_meets_the_budget(start):
    flow = await start({"a": "Rain is due. Bring a coat.", "b": "RAIN is due! Roads may flood by noon."}, wordBudget=7)
    assert await draft(flow) == "- Rain is due. (a)\n- Bring a coat. (a)\n"
    completed = [each.activityId for each in await flow.history() if each.type == "execution_completed"]
    assert completed[3:] == ["write", "critique"] * 3


async def test_each_rejection_changes_the_digest_and_the_rules_still_hold(start):
    flow = await start({"a": "Cats nap. Dogs bark. Owls hunt mice at night."}, wordBudget=4)
    assert await draft(flow) == "- Cats nap. (a)\n- Dogs bark. (a)\n"
    await flow.respond("reject", comment="Drop DOGS")
    assert await draft(flow) == "- Cats nap. (a)\n"
    await flow.respond("reject", comment="Checked by Ada")
    assert await draft(flow) == "Note: Checked by Ada\n\n- Cats nap. (a)\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
async def test_any_unicode_encoding_and_script(start, encoding):
    sentences = ["雨が降る。", "नदी बहती है।", "هل وصل القطار؟"]
    flow = await start({"a": " ".join(sentences).encode(encoding)})
    assert await draft(flow) == "".join(f"- {each} (a)\n" for each in sentences)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": "Fine.", "b.png": b"\x89PNG\r\n\x1a\n"}, "/inputs/b.png is not text"),
        ({"zeros": bytes(64)}, "/inputs/zeros is not text"),
        ({}, "there are no documents"),
        ({"a": ""}, "the digest is empty"),
        ({"a": "word " * 81}, "the first sentence alone has 81 words"),
    ],
)
async def test_bad_input_is_named(start, files, message):
    assert message in (await (await start(files)).wait()).error.message


@pytest.mark.parametrize("before", [None, b"\xffan older digest"])
async def test_a_rollback_restores_what_was_published_before(start, published, before):
    if before:
        published.parent.mkdir()
        published.write_bytes(before)
    flow = await start({"a": "Cats nap."})
    await approve(flow)
    assert published.read_bytes() == b"- Cats nap. (a)\n"
    await flow.rollback("review")
    await flow.wait()
    assert (published.read_bytes() if published.exists() else None) == before


async def test_correcting_one_of_200_documents_summarises_only_that_one_again(start, published, tmp_path):
    documents = {f"{n:03}.txt": f"Depot {n} has {n * 3} crates. Stock is counted weekly." for n in range(200)}
    flow = await start(documents, wordBudget=600)
    await approve(flow)
    events_before = len(await flow.history())

    await flow.rollback("collect", reuse=True, edits={"files": {"/inputs/077.txt": "Depot 77 is empty."}})
    await approve(flow)
    history = (await flow.history())[events_before:]
    declined = [(each.activityId, getattr(each, "index", None)) for each in history if each.type == "reuse_declined"]
    assert [index for name, index in declined if name == "summarise"] == [77]
    (fan,) = [each for each in (await flow.state()).activities if each.activity_id == "summarise"]
    assert fan.items.reused == 199
    assert "- Depot 77 is empty. (077.txt)\n" in published.read_text()

    corrected = documents | {"077.txt": "Depot 77 is empty."}
    fresh = await start(corrected, wordBudget=600, publishTo=str(tmp_path / "other"))
    await approve(fresh)
    assert await tree(flow) == await tree(fresh)
    assert published.read_bytes() == (tmp_path / "other" / "digest.txt").read_bytes()
