"""`@skill`, and the exceptions with which a skill steers its retries."""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, overload

from phaseline.bridge.durations import parse_duration_ms

Function = TypeVar("Function", bound=Callable[..., Any])

Duration: TypeAlias = int | str | timedelta
"""Milliseconds, or text such as "30s"."""

_MARK = "__phaseline_skill__"


class NonRetryable(Exception):
    """Raised by a skill when another attempt would fail in the same way."""


class Retry(Exception):
    """Raised by a skill to use a retry, after `after` (milliseconds, "30s" or a timedelta) if that is given."""

    def __init__(self, message: str = "the skill asked to be retried", *, after: Duration | None = None):
        super().__init__(message)
        self.after_ms = optional_ms(after)


def optional_ms(duration: Duration | None) -> int | None:
    if isinstance(duration, timedelta):
        duration = round(duration / timedelta(milliseconds=1))
    return None if duration is None else parse_duration_ms(duration)


@dataclass(frozen=True)
class Skill:
    id: str
    version: str | None
    """None if its source cannot be found, as in an interactive session."""
    function: Callable[..., Any]
    is_async: bool

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""


@overload
def skill(id: Function, /) -> Function: ...
@overload
def skill(id: str | None = None, *, version: str | None = None) -> Callable[[Function], Function]: ...
def skill(id: Any = None, *, version: str | None = None) -> Any:
    """Mark a function of one `Context` as a skill, and leave it callable as it was.

    `id` defaults to the function's name, and `version` to a digest of its source file.
    """
    if callable(id):
        return skill()(id)
    if id is not None and not (isinstance(id, str) and id):
        raise TypeError(f"expected a skill's id to be a non-empty string, but found {id!r}")

    def mark(function: Function) -> Function:
        name = id or function.__name__
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"the skill {name!r} is a generator; return a result, and report with ctx.progress")
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise TypeError(f"the skill {name!r} must take one argument, its Context") from None
        stamp = source_digest(function) if version is None else str(version)
        marked = Skill(name, stamp, function, inspect.iscoroutinefunction(function))
        setattr(function, _MARK, (*skills_of(function), marked))
        return function

    return mark


def skills_of(candidate: object) -> tuple[Skill, ...]:
    """The skills that an object was marked as: one for each `@skill` on it."""
    marks = inspect.getattr_static(candidate, _MARK, ())
    return marks if isinstance(marks, tuple) else ()


def source_digest(function: Callable[..., Any]) -> str | None:
    try:
        source = Path(inspect.getfile(inspect.unwrap(function))).read_bytes()
    except (OSError, TypeError):
        return None
    return hashlib.sha256(source).hexdigest()[:12]
