"""A real server and real executors, on real time and with the default settings."""

import asyncio
import itertools
import time

from phaseline import Client
from support.waiting import until


async def health(http, server):
    """The service's status, then each endpoint's."""
    async with http.get(f"{server.url}/v1/services") as response:
        (service,) = (await response.json())["items"]
    return [each["status"] for each in [service, *service["endpoints"]]]


async def health_becomes(http, server, *wanted):
    async def has_become():
        return await health(http, server) == list(wanted)

    await until(has_become)


def ms(entry):
    return round(entry.time.timestamp() * 1000)


async def test_four_tries_at_the_default_gaps_across_a_crash_and_one_if_final(site, restart):
    server = site.server(site.executor().url)
    async with Client(server.url) as client:
        flow = await site.start(client, site.task("fails"))
        await site.entries(flow, "retry_scheduled", 3)
        await restart(server)
        assert (await flow.wait(30)).error.message == "OSError: try 4"
        assert site.runs(flow) == [("fails", attempt) for attempt in (1, 2, 3, 4)]
        timers, starts = await site.entries(flow, "retry_scheduled"), await site.entries(flow, "attempt_started")
        print("gaps in ms:", [ms(later) - ms(earlier) for earlier, later in itertools.pairwise(starts)])
        for delay_ms, timer, start in zip([500, 1000, 1500], timers, starts[1:], strict=True):
            assert delay_ms <= timer.dueMs - ms(timer) <= 1.1 * delay_ms
            assert ms(start) >= timer.dueMs

        flow = await site.start(client, site.task("fails"), final=True)
        assert ((await flow.wait(30)).error.message, site.runs(flow)) == ("try 1", [("fails", 1)])


async def test_work_moves_to_the_other_endpoint_and_back(site, http):
    first, second = site.executor(), site.executor()
    server = site.server(first.url, second.url)
    async with Client(server.url) as client:

        async def outcomes():
            activity = site.task("quick", retryCount=0, fallbackMode="SKIP")
            flows = await asyncio.gather(*(site.start(client, activity) for _ in range(8)))
            return {(await flow.wait(30)).activities[0].status for flow in flows}

        first.kill()
        assert await outcomes() == {"completed"}
        await health_becomes(http, server, "healthy", "unavailable", "healthy")
        second.kill()
        assert await outcomes() == {"skipped"}
        assert await health(http, server) == ["unavailable"] * 3
        await asyncio.to_thread(first.start)
        await health_becomes(http, server, "healthy", "healthy", "unavailable")
        assert await outcomes() == {"completed"}


async def test_twenty_seconds_without_the_only_executor_fail_no_flow_and_end_in_no_stampede(site, http):
    executor = site.executor()
    server = site.server(executor.url)
    async with Client(server.url) as client:
        steps = [site.task(name, {"skillId": "quick"}) for name in "abc"]
        flows = await asyncio.gather(*(site.start(client, *steps, seconds=0.2) for _ in range(40)))
        executor.kill()
        back_at = time.monotonic() + 20
        for left in reversed(range(200)):
            flows.append(await client.start("test", {"folder": str(site.folder), "seconds": 0.2}))
            await asyncio.sleep(back_at - left / 10 - time.monotonic())  # The outage is the subject, so it is timed.
        assert await health(http, server) == ["unavailable"] * 2
        await asyncio.to_thread(executor.start)
        assert {(await flow.wait(90)).status for flow in flows} == {"completed"}

        held = flows[40:]
        assert all(site.runs(flow) == [("a", 1), ("b", 1), ("c", 1)] for flow in held)
        released = sorted([ms((await site.entries(flow, "execution_released"))[0]) for flow in held])
        print("held flows released by ms:", {t: sum(r - released[0] < t for r in released) for t in (100, 500, 1000)})
        print("the last after", released[-1] - released[0], "ms")
        # A slower machine only spreads them further, unless it stalls for a second before releasing the first.
        assert sum(each - released[0] < 100 for each in released) <= len(held) // 2


async def test_an_accepted_attempt_outlives_two_crashes_of_the_server_and_runs_once(site, restart):
    url = site.executor().url
    server = site.server(url, socket=url.replace("http", "ws"))
    async with Client(server.url) as client:
        flows = [await site.start(client, site.task("held", targetService=each)) for each in ("far", "socket")]
        for flow in flows:
            await site.entries(flow, "attempt_accepted", 1)
        await restart(server)
        assert [(await flow.state()).activities[0].status for flow in flows] == ["running"] * 2
        server.kill()
        site.release()  # They end while there is nobody to tell.
        await asyncio.to_thread(server.start)
        for flow in flows:
            assert ((await flow.wait(30)).output, site.runs(flow)) == (1, [("held", 1)])
            assert await flow.read("/agents/held/out") == b"half" * 100_000
            assert await site.entries(flow, "attempt_failed") == []


async def test_once_work_whose_executor_dies_waits_for_a_person(site, restart):
    executor = site.executor()
    server = site.server(executor.url)
    async with Client(server.url) as client:
        activity = site.task("held", {"effect": "ONCE"}, heartbeatTimeout="1s", retryDelay=0)
        accepted = await site.start(client, activity)
        await site.entries(accepted, "attempt_accepted", 1)
        unanswered = await site.start(client, activity)
        await until(lambda: site.runs(unanswered))
        await restart(executor)
        site.release()
        for flow in accepted, unanswered:
            await flow.wait(30)
        await restart(server)
        for flow in accepted, unanswered:
            (request,) = (await flow.wait(30)).requests
            assert (request.kind, request.service, site.runs(flow)) == ("escalation", "far", [("held", 1)])
            await flow.respond("retry")
            assert ((await flow.wait(30)).output, len(site.runs(flow))) == (2, 2)
