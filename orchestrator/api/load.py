"""Back-pressure: what the requests in progress may hold between them."""

from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from phaseline.bridge.limits import Limits
from phaseline.orchestrator.core.errors import Unavailable

_HELD = web.RequestKey("held_bytes", int)


class Load:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.requests = 0
        self.buffered_bytes = 0

    @contextmanager
    def admitting(self, request: web.Request, *, is_exempt: bool) -> Iterator[None]:
        if self.requests >= self._limits.max_http_requests and not is_exempt:
            raise self._busy("max_http_requests")
        self.requests += 1
        request[_HELD] = 0
        try:
            yield
        finally:
            self.requests -= 1
            self.buffered_bytes -= request[_HELD]

    def hold(self, request: web.Request, size: int) -> None:
        """Count part of a body until its request ends. A body that is alone always fits, or it never would."""
        if self.buffered_bytes + size > self._limits.max_buffered_bytes and self.buffered_bytes > request[_HELD]:
            raise self._busy("max_buffered_bytes")
        self.buffered_bytes += size
        request[_HELD] += size

    def _busy(self, name: str) -> Unavailable:
        return Unavailable(f"{self._limits.exceeded(name, 'the load on this server')}; try again")


LOAD = web.AppKey("load", Load)
