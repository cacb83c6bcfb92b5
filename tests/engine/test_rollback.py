import pytest

from phaseline import Conflict, Invalid
from support.rig import human, phase, statuses, task
from support.waiting import until


async def tree(flow, **keys):
    return {file.path: (await flow.read(file.path, at=keys.get("at"))).decode() for file in await flow.files(**keys)}


@pytest.fixture
def writers(rig):
    """`base` writes two files; `edit` changes one, deletes the other and adds a third."""

    @rig.skill
    async def base(ctx):
        await ctx.vfs.write("/changed", "base")
        await ctx.vfs.write("/deleted", "base")
        return "base"

    @rig.skill
    async def edit(ctx):
        async def texts(folder):
            return {path: await ctx.vfs.read_text(path) for path in await ctx.vfs.list(folder)}

        saw = {"files": await texts("/"), "previous": await texts("/previous"), "vars": dict(ctx.vars)}
        rig.saw = saw
        await ctx.vfs.write("/changed", f"edit {len(ctx.feedback)}")
        await ctx.vfs.write(f"/added{len(ctx.feedback)}", "new")
        await ctx.vfs.delete("/deleted")
        return "edit"

    return [task("base", outputKey="shared"), task("edit", outputKey="shared")]


async def test_a_rejection_restores_files_and_variables_and_feedback_adds_up(rig, writers):
    flow = await rig.start(phase("one", "base"), phase("two", "edit", exitHumanActivityId="ok"), activities=writers)
    first = await flow.wait()
    for comment in ("shorter", "in French"):
        await flow.respond("reject", comment=comment)
        await flow.wait()
    assert rig.saw == {
        "files": {"/changed": "base", "/deleted": "base"},
        "previous": {"/previous/added1": "new", "/previous/changed": "edit 1"},
        "vars": {"shared": "base"},
    }
    assert [ctx.feedback for ctx in rig.calls["edit"]] == [[], ["shorter"], ["shorter", "in French"]]
    assert len({ctx.idempotency_key for ctx in rig.calls["edit"]}) == 3
    assert rig.counts() == {"base": 1, "edit": 3}
    assert await tree(flow) == {"/added2": "new", "/changed": "edit 2"}
    assert await tree(flow, at=first.seq) == {"/added0": "new", "/changed": "edit 0"}
    assert await flow.read("/previous/changed") == b"edit 1"
    await flow.respond("approve")
    told = [event async for event in flow.events() if event.type != "flow_step"]
    place = next(place for place, event in enumerate(told) if event.type == "phase_rolled_back")
    assert (told[place].to_phase_id, told[place].feedback, told[place + 1].type) == ("two", "shorter", "phase_started")


async def test_feedback_goes_only_to_what_runs_again(rig):
    rig.echoes("a", "b", "c", "d")
    flow = await rig.start(
        phase("one", "a"), phase("two", "b"), phase("three", "c", exitHumanActivityId="ok"), phase("four", "d")
    )
    await flow.wait()
    with pytest.raises(Conflict, match='"four" to have started'):
        await flow.respond("reject", rollback_to="four")
    await flow.respond("reject", comment="again", rollback_to="two")
    await flow.wait()
    await flow.respond("approve")
    await flow.result()
    assert {name: calls[-1].feedback for name, calls in rig.calls.items()} == {
        "a": [],
        "b": ["again"],
        "c": ["again"],
        "d": [],
    }


async def test_rolling_back_a_running_flow_cancels_what_is_in_flight(rig):
    rig.latched("a", "b")
    rig.latch("a").set()
    flow = await rig.start(phase("one", "a"), phase("two", "b", "ask", parallel=True), activities=[human("ask")])
    (request,) = (await rig.reaches(flow, "b", "running")).requests
    rig.latch("a").clear()
    state = await flow.rollback("one")
    assert statuses(state.phases) == {"one": "running", "two": "rolled_back"}
    assert (statuses(state.activities), state.vars) == ({"a": "running", "b": "pending", "ask": "pending"}, {})
    await until(lambda: rig.calls["b"][0].cancelled)
    with pytest.raises(Conflict, match="withdrawn"):
        await flow.respond("approve", request=request)
    with pytest.raises(Conflict):
        await flow.rollback("two")
    with pytest.raises(Invalid, match='did you mean "one"'):
        await flow.rollback("onee")


async def test_a_finished_flow_rolls_back_past_max_visits_unless_it_was_cancelled(rig):
    @rig.skill
    async def a(ctx):
        if len(rig.calls["a"]) > 3:
            await rig.latch("never").wait()
        return 1 / len(ctx.feedback)

    flow = await rig.start(phase("one", "a", maxVisits=1))
    assert (await flow.wait()).status == "failed"
    for output in (1, 0.5):
        assert (await flow.rollback(feedback="again")).error is None
        assert await flow.result() == output
    await flow.rollback()
    await flow.cancel()
    with pytest.raises(Conflict, match="is cancelled"):
        await flow.rollback()


async def test_a_held_flow_stays_held_after_a_rollback(rig):
    rig.latched("a")
    flow = await rig.start(phase("one", "a"))
    await flow.pause()
    state = await flow.rollback()
    assert (state.paused_for, statuses(state.activities)) == ("resume", {"a": "pending"})


async def test_the_latest_start_is_that_of_the_current_branch(rig):
    @rig.skill
    async def count(ctx):
        return ctx.vars.get("count", 0) + 1

    rig.latched("b")
    rig.latch("b").set()
    flow = await rig.start(
        phase("one", "count", next=[{"when": "count == 2", "to": "END"}]), phase("two", "b", next=[{"to": "one"}])
    )
    assert await flow.result() == 2
    rig.latch("b").clear()
    assert (await flow.rollback("two")).vars == {"count": 1}
    assert (await flow.rollback("one")).vars == {}


async def test_fallback_rollback_passes_the_error_on_and_is_bounded(rig):
    rig.echoes("make", "later")
    rig.skill(lambda ctx: 1 / 0, "check")
    flow = await rig.start(
        phase("one", "make", maxVisits=3),
        phase("two", "check", "later"),
        activities=[task("check", agent_config={"fallbackMode": "ROLLBACK", "rollbackTo": "one"})],
    )
    assert (await flow.wait()).requests[0].kind == "escalation"
    assert rig.calls["make"][-1].feedback == ['"check" failed: ZeroDivisionError: division by zero'] * 2
    await flow.respond("skip")
    assert (await flow.result(), rig.counts()) == ("later", {"make": 3, "check": 3, "later": 1})
