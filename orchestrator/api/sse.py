"""Server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping

import msgspec
from aiohttp import web

from phaseline.bridge.faults import Fault
from phaseline.orchestrator.api import load
from phaseline.orchestrator.api.problems import STREAMING
from phaseline.orchestrator.api.routing import Call
from phaseline.orchestrator.core.bodies import EventsQuery, FlowEventsQuery
from phaseline.orchestrator.core.errors import Invalid, PhaselineError
from phaseline.orchestrator.runtime.subscriptions import Delivery

KEEP_ALIVE_S = 15.0

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def follow_flow(call: Call[FlowEventsQuery]) -> web.StreamResponse:
    after = _cursor(call) or "0"
    if not (after.isascii() and after.isdigit() and len(after) < 19):
        raise Invalid("the cursor is invalid", [Fault("after", f'expected an event\'s seq, but found "{after}"')])
    deliveries = call.engine.subscriptions.follow(call["flowId"], int(after), for_long=call.query.follow)
    return web.Response(status=204) if deliveries is None else await _stream(call.request, b"", deliveries)


async def follow_all(call: Call[EventsQuery]) -> web.StreamResponse:
    cursor, deliveries = call.engine.subscriptions.follow_all(_cursor(call))
    # An id at once, so that a client that loses its connection before the first event still misses none.
    return await _stream(call.request, f"id: {cursor}\n".encode(), deliveries)


def _cursor(call: Call[EventsQuery] | Call[FlowEventsQuery]) -> str | None:
    return call.request.headers.get("Last-Event-ID") or call.query.after  # A browser reconnects to the same URL.


async def _stream(
    request: web.Request, opening: bytes, deliveries: AsyncGenerator[Delivery, None]
) -> web.StreamResponse:
    async def messages() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(deliveries):
            yield opening + b"retry: 1000\n\n"
            async for event_id, frame in deliveries:
                head = f"id: {event_id}\nevent: {frame['type']}\n" if event_id else f"event: {frame['type']}\n"
                yield head.encode() + data_line(frame)

    return await send_events(request, messages())


def data_line(value: object) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


async def send_events(
    request: web.Request, messages: AsyncGenerator[bytes, None], headers: Mapping[str, str] | None = None
) -> web.StreamResponse:
    response, writing = web.StreamResponse(headers={**_HEADERS, **(headers or {})}), asyncio.Lock()

    async def send(data: bytes) -> None:
        async with writing:
            await load.write(response, data)

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            await send(b": keep-alive\n\n")

    request[STREAMING] = True
    await response.prepare(request)
    try:
        async with contextlib.aclosing(messages), asyncio.TaskGroup() as tasks:
            keeping_alive = tasks.create_task(keep_alive())
            async for message in messages:
                await send(message)
            keeping_alive.cancel()
    except* (TimeoutError, ConnectionError, PhaselineError):
        if request.transport:
            request.transport.abort()
    return response
