"""What an attempt is given and how it ends, wherever it runs. Events store `Failure` and `Reads` as they are."""

from typing import TypeAlias

from msgspec import Struct

from phaseline.bridge.values import Json
from phaseline.vfs.manifest import Changes


class _Record(Struct, frozen=True, omit_defaults=True, rename="camel"):
    pass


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


class Reads(_Record, frozen=True):
    """What an attempt learned from its snapshot."""

    files: dict[str, str | None] = {}
    """For each path: its digest, "folder", or null if nothing was there."""
    listings: dict[str, str] = {}
    """For each folder: a digest of the paths under it."""
    vars: list[str] = []
    all_vars: bool = False
    """It went through all the variables, so it also depends on which there are."""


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


Outcome: TypeAlias = Success | Failure
