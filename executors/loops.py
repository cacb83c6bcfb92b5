"""An event loop in a thread of its own, for `async def` skills in a process that we own.

A skill that blocks without yielding then stops neither timers, nor the API, nor heartbeats. When one blocks
for long, the attempts that have not begun move to a fresh loop, and the old one ends once it has no work.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Coroutine
from typing import Any
from weakref import WeakKeyDictionary

logger = logging.getLogger("phaseline")

_BLOCKED_S = 2.0

Job = Callable[[], Coroutine[Any, Any, None]]


class _Thread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.tasks: dict[Job, asyncio.Task[None]] = {}
        self.retired = False
        self.turns = 0
        threading.Thread(target=self._run, name="phaseline-async-skills", daemon=True).start()

    def _run(self) -> None:
        while not self.loop.is_closed():
            # asyncio lets these out of the loop when a task raises one; the skill that awaits the task still gets it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
                self.loop.close()

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended, so it holds nothing left to act on.
            self.loop.call_soon_threadsafe(function, *arguments)

    def begin(self, job: Job) -> None:
        self.tasks[job] = self.loop.create_task(job())
        self.tasks[job].add_done_callback(lambda _: self.forget(job))

    def cancel(self, job: Job) -> None:
        if task := self.tasks.get(job):
            task.cancel()

    def forget(self, job: Job | None = None) -> None:
        if job:
            del self.tasks[job]
        if self.retired and not self.tasks:
            self.loop.stop()


class SkillLoop:
    def __init__(self) -> None:
        self._home = asyncio.get_running_loop()
        self._thread = _Thread()
        self._lock = threading.Lock()
        self._waiting: dict[Job, None] = {}
        self._begun_on: WeakKeyDictionary[Job, _Thread] = WeakKeyDictionary()
        self._watch: asyncio.TimerHandle | None = None

    def start(self, job: Job) -> Callable[[], None]:
        """Run `job` as a task, and return what cancels it."""
        with self._lock:
            was_idle = not self._waiting  # Else the thread comes for the next job by itself.
            self._waiting[job] = None
        if was_idle:
            self._wake()
        return lambda: self._cancel(job)

    def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        self._retire()

    def _wake(self) -> None:
        self._thread.call(self._begin_next, self._thread)
        if self._watch is None:
            self._watch = self._home.call_later(_BLOCKED_S, self._check, self._thread.turns)

    def _begin_next(self, thread: _Thread) -> None:
        """One job for each turn of the loop, so that a job that blocks at once takes no other with it."""
        with self._lock:
            if thread.retired or not self._waiting:
                return
            job = next(iter(self._waiting))
            del self._waiting[job]
            thread.turns += 1
            thread.begin(job)
            self._begun_on[job] = thread
        thread.loop.call_soon(self._begin_next, thread)

    def _cancel(self, job: Job) -> None:
        with self._lock:
            self._waiting.pop(job, None)
            if thread := self._begun_on.get(job):
                thread.call(thread.cancel, job)

    def _check(self, turns_before: int) -> None:
        self._watch = None
        if not self._waiting:
            return
        if self._thread.turns == turns_before:
            logger.warning("an async skill is blocking its event loop; make it a plain `def`, or await in it")
            self._retire()
            self._thread = _Thread()
        self._wake()

    def _retire(self) -> None:
        with self._lock:
            self._thread.retired = True
        self._thread.call(self._thread.forget)
