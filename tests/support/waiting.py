"""Waiting for conditions, and a clock that tests move."""

import asyncio
import inspect
import time


async def until(condition, timeout_s=30):
    """The first true value of `condition()`, which may be async."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {inspect.getsource(condition)}"
        await asyncio.sleep(0.005)


class ManualClock:
    def __init__(self):
        self._now_ms = 1_800_000_000_000
        self._sleepers = {}

    def now_ms(self):
        return self._now_ms

    def call_by(self, time_ms, callback):
        key = object()
        self._sleepers[key] = callback
        return lambda: self._sleepers.pop(key, None)

    def advance(self, duration_ms):
        self._now_ms += duration_ms
        for callback in list(self._sleepers.values()):
            callback()
