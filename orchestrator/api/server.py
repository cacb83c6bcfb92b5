"""The HTTP server."""

import re
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from phaseline.bridge.listening import is_loopback, listen, shows
from phaseline.orchestrator.api import console
from phaseline.orchestrator.api.openapi import document
from phaseline.orchestrator.api.problems import as_problems
from phaseline.orchestrator.api.routes import ATTEMPT_ROUTES, ROUTES
from phaseline.orchestrator.api.routing import CALLER, ENGINE, reply
from phaseline.orchestrator.core.errors import Invalid, Unauthorized, Unavailable
from phaseline.orchestrator.core.flow.records import Person
from phaseline.orchestrator.runtime.engine import Engine

_SHUTDOWN_S = 5


@asynccontextmanager
async def serving(
    engine: Engine,
    host: str,
    port: int,
    token: str | None = None,
    *,
    public_url: str | None = None,
    attempts_only: bool = False,
) -> AsyncIterator[str]:
    """Serve an engine, and give its URL. Port 0 takes a free one.

    With `attempts_only` it serves only what services call back, all of which needs an attempt's token.
    """
    if not (token or attempts_only or await is_loopback(host)):
        raise Invalid(f"{host!r} is not a loopback address; set PHASELINE_TOKEN to serve other machines")
    if public_url is None and engine.options.is_called_back and host in ("", "0.0.0.0", "::"):
        raise Invalid(
            f"services and workers cannot call back to {host!r}; give their way to this server as --public-url"
        )
    if public_url is not None and not re.fullmatch(r"https?://[^/?#\s]+(/[^?#\s]*)?", public_url):
        raise Invalid(f"expected a public URL such as http://orchestrator:8700, but found {public_url!r}")
    app = _app(engine, token, attempts_only=attempts_only)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_S)
    await runner.setup()
    try:
        try:
            url = await listen(runner, host, port)
        except OSError as error:
            raise Unavailable(str(error)) from error
        engine.outposts.reachable_at(public_url or url)
        yield url
    finally:
        engine.subscriptions.close()  # Streams and long polls end now, and do not hold up the shutdown.
        await runner.cleanup()


def _app(engine: Engine, token: str | None, *, attempts_only: bool) -> web.Application:
    app = web.Application(middlewares=[as_problems])
    app[ENGINE] = engine
    public: set[object] = set()
    for route in ATTEMPT_ROUTES if attempts_only else ROUTES:
        # The router's default pattern for a name leaves out braces, which an id may hold.
        path = re.sub(r"{(\w+)}", lambda name: f"{{{name[1]}:{'.*' if name[1] == 'path' else '[^/]+'}}}", route.path)
        methods = [route.method, "HEAD"] if route.returns == "application/octet-stream" else [route.method]
        added = [app.router.add_route(method, path, route.handle) for method in methods]
        public.update(added if route.public else ())
    if not attempts_only:
        app.router.add_get("/openapi.json", _openapi)
        public.update(app.router.add_get(path, handler) for path, handler in console.ROUTES.items())
    if token:
        app.middlewares.append(_requiring(token, public))
    return app


def _requiring(token: str, public: Collection[object]) -> Middleware:
    @web.middleware
    async def require_token(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.route not in public:
            if not shows(request, token):
                raise Unauthorized("expected the header `Authorization: Bearer` with the server's PHASELINE_TOKEN")
            request[CALLER] = Person("admin")
        return await handler(request)

    return require_token


async def _openapi(request: web.Request) -> web.Response:
    return reply(document())
