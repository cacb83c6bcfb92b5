"""What an attempt is given and how it ends, wherever it runs. Events store `Failure` and `Reads` as they are."""

from typing import TypeAlias

from msgspec import Struct

from phaseline.bridge.values import Json
from phaseline.vfs.manifest import Changes


class _Record(Struct, frozen=True, omit_defaults=True, rename="camel"):
    pass


class Reads(_Record, frozen=True):
    """What an attempt learned from its snapshot."""

    files: dict[str, str | None] = {}
    """For each path: its digest, "folder", or null if nothing was there."""
    listings: dict[str, str] = {}
    """For each folder: a digest of the paths under it."""
    vars: list[str] = []
    all_vars: bool = False
    """It went through all the variables, so it depends on each of them and on which there are."""
    called: bool = False
    """It used `ctx.bridge.call`."""


def merged_reads(*parts: Reads) -> Reads:
    return Reads(
        {path: seen for part in parts for path, seen in part.files.items()},
        {folder: digest for part in parts for folder, digest in part.listings.items()},
        list(dict.fromkeys(name for part in parts for name in part.vars)),
        any(part.all_vars for part in parts),
        any(part.called for part in parts),
    )


class Step(_Record, frozen=True):
    """What `ctx.step` recorded."""

    result: Json
    files: Changes = {}
    reads: Reads | None = None


class Assignment(_Record, frozen=True):
    """One attempt at an execution."""

    flow_id: str
    phase_id: str | None
    activity_id: str
    skill_id: str
    attempt: int
    idempotency_key: str
    home: str
    input: Json
    params: dict[str, Json]
    feedback: list[str]
    item: Json = None
    index: int | None = None
    deadline_ms: int | None = None
    steps: dict[str, Step] = {}
    """What earlier attempts recorded, by name."""
    answers: dict[str, Json] = {}
    """What people answered to earlier attempts, by the question's key."""


class Success(_Record, frozen=True, tag="success"):
    result: Json
    files: Changes = {}
    reads: Reads | None = None
    """None if it read nothing."""
    skill_version: str | None = None


class Failure(_Record, frozen=True, tag="failure"):
    message: str
    retryable: bool = True
    retry_after_ms: int | None = None
    traceback: str | None = None


class Ask(_Record, frozen=True, tag="ask"):
    """The skill cannot go on without a person."""

    key: str
    prompt: str
    schema: Json = None


Outcome: TypeAlias = Success | Failure | Ask


class Call(_Record, frozen=True):
    """`ctx.bridge.call`: a skill's own call to a service."""

    service: str
    skill_id: str
    input: Json
    files: Changes
    """What the caller has changed so far, which the callee sees."""
    max_attempts: int
    retry_delay_ms: int | None
    retry_max_delay_ms: int | None
    timeout_ms: int | None
