"""The HTTP server."""

import asyncio
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from phaseline.orchestrator.api.openapi import document
from phaseline.orchestrator.api.problems import as_problems
from phaseline.orchestrator.api.routes import ROUTES
from phaseline.orchestrator.api.routing import CALLER, ENGINE, reply
from phaseline.orchestrator.core.errors import Invalid, Unauthorized, Unavailable
from phaseline.orchestrator.runtime.engine import Engine

_SHUTDOWN_S = 5


@asynccontextmanager
async def serving(engine: Engine, host: str, port: int, token: str | None = None) -> AsyncIterator[str]:
    """Serve an engine, and give its URL. Port 0 takes a free one."""
    if not await _is_loopback(host):
        raise Invalid(f"expected a loopback address, but found {host!r}; other addresses are not supported yet")
    runner = web.AppRunner(
        _app(engine, token), access_log=None, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_S
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except OSError as error:
            raise Unavailable(f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}") from error
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        engine.subscriptions.close()  # Streams and long polls end now, and do not hold up the shutdown.
        await runner.cleanup()


def _app(engine: Engine, token: str | None) -> web.Application:
    app = web.Application(middlewares=[as_problems, *([_requiring(token)] if token else [])])
    app[ENGINE] = engine
    for route in ROUTES:
        # The router's default pattern for a name leaves out braces, which an id may hold.
        path = re.sub(r"{(\w+)}", lambda name: f"{{{name[1]}:{'.+' if name[1] == 'path' else '[^/]+'}}}", route.path)
        app.router.add_route(route.method, path, route.handle)
        if route.returns == "application/octet-stream":
            app.router.add_route("HEAD", path, route.handle)
    app.router.add_get("/openapi.json", _openapi)
    app.router.add_get("/", _index)
    return app


def _requiring(token: str) -> Middleware:
    public = {route.path for route in ROUTES if route.public}

    @web.middleware
    async def require_token(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in public:
            scheme, _, shown = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(os.fsencode(shown.strip()), os.fsencode(token)):
                raise Unauthorized("expected the header `Authorization: Bearer` with the server's PHASELINE_TOKEN")
            request[CALLER] = "admin"
        return await handler(request)

    return require_token


async def _is_loopback(host: str) -> bool:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host or "0.0.0.0", None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Invalid(f"cannot resolve the host {host!r}: {error}") from error
    return all(ipaddress.ip_address(address[4][0]).is_loopback for address in found)


async def _openapi(request: web.Request) -> web.Response:
    return reply(document())


async def _index(request: web.Request) -> web.Response:
    return reply({"name": "Phaseline", "openapi": "openapi.json"})
