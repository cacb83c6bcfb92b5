import asyncio

from phaseline.orchestrator.api import sse
from support.rig import phase
from support.waiting import until


async def frames(api, path, count=None, **keys):
    """A stream's first `count` events, or all until it ends."""
    found = []
    async with api.stream(path, **keys) as messages:
        async for message in messages:
            if "data" in message:
                found.append(message)
            if len(found) == count:
                break
    return found


async def test_p18_a_stream_resumes_after_any_event_with_no_gap_or_repeat(api, rig):
    """The clock stands still here, so ids made from the time would all collide."""
    rig.echoes("a", "b")
    flow = await rig.start(phase("one", "a"), phase("two", "b", exitHumanActivityId="ok"))
    path = f"/v1/flows/{flow.id}/events"
    live = asyncio.create_task(frames(api, path))
    for decision in ("reject", "approve"):
        await flow.wait()
        await flow.respond(decision)
    whole = await live
    assert len({each["event"] for each in whole}) == 9
    assert all((each["id"], each["event"]) == (str(each["data"]["seq"]), each["data"]["type"]) for each in whole)
    seqs = [int(each["id"]) for each in whole]
    assert seqs == sorted(set(seqs))
    assert await frames(api, path) == whole
    for place, seq in enumerate(seqs[:-1], 1):
        assert await frames(api, path, params={"after": seq}) == whole[place:]
        assert await frames(api, path, params={"after": 0}, headers={"Last-Event-ID": str(seq)}) == whole[place:]
    for after, status in [(seqs[-1], 204), (seqs[-1] + 1, 422), ("x", 422), ("²", 422)]:
        async with api.http.get(api.url + path, params={"after": after}) as response:
            assert response.status == status


async def test_the_stream_of_all_flows_starts_now_and_resumes_anywhere(api, rig):
    rig.echoes("a")
    await (await rig.start(phase("one", "a"))).result()
    async with api.stream("/v1/events") as messages:
        opening = await anext(messages)
        flows = await asyncio.gather(*(rig.session.start("test") for _ in range(3)))
        whole = [await anext(messages) for _ in range(3 * 7)]
    assert {each["data"]["flowId"] for each in whole} == {flow.id for flow in flows}
    for place, cursor in enumerate([opening["id"], *(each["id"] for each in whole[:-1])]):
        assert await frames(api, "/v1/events", len(whole) - place, headers={"Last-Event-ID": cursor}) == whole[place:]
    for cursor in ("nonsense", "99999-0"):
        await api("GET", "/v1/events", 422, params={"after": cursor})


async def test_a_quiet_stream_is_kept_alive_and_progress_has_no_id(api, rig, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)

    @rig.skill
    async def a(ctx):
        await rig.latch("go").wait()
        ctx.progress("one\n\nevent: forged")

    flow = await rig.start(phase("one", "a"))
    progress = []
    async with api.stream(f"/v1/flows/{flow.id}/events") as messages:
        async for message in messages:
            if message == {"": "keep-alive"}:
                rig.latch("go").set()
            elif message.get("data", {}).get("status") == "progress":
                progress.append((set(message), message["data"]["message"]))
    assert progress == [({"event", "data"}, "one\n\nevent: forged")]


async def test_a_stalled_subscriber_slows_no_flow_and_is_disconnected(api, rig, monkeypatch):
    monkeypatch.setattr("phaseline.orchestrator.api.load.STALL_S", 0.2)

    @rig.skill
    async def a(ctx):
        return "x" * 5_000_000

    async with api.stream("/v1/events") as messages:
        await anext(messages)
        assert rig.engine.subscriptions._watchers
        for _ in range(6):
            await (await rig.start(phase("one", "a"))).result()
        await until(lambda: not rig.engine.subscriptions._watchers)
