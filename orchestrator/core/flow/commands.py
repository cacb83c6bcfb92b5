"""What a flow is asked to do, by people and by the runners of its attempts. Any command may arrive twice."""

from msgspec import Struct

from phaseline.bridge.outcomes import Outcome
from phaseline.bridge.values import Json
from phaseline.orchestrator.core.flow.events import Answer
from phaseline.vfs.manifest import Changes


class Command(Struct, frozen=True):
    pass


class Start(Command, frozen=True):
    definition_id: str
    version: int
    digest: str
    salt: str
    input: dict[str, Json]
    files: Changes
    pinned: bool = False
    """The caller chose the version, so a repeat must choose the same one."""


class Pause(Command, frozen=True):
    pass


class Resume(Command, frozen=True):
    pass


class Advance(Command, frozen=True):
    pass


class Cancel(Command, frozen=True):
    pass


class RetryFlow(Command, frozen=True):
    pass


class Rollback(Command, frozen=True):
    to_phase_id: str | None = None
    feedback: str | None = None


class Respond(Command, frozen=True):
    request_id: str
    answer: Answer
    by: str | None = None


class Report(Command, frozen=True):
    attempt_id: int
    outcome: Outcome


class Say(Command, frozen=True):
    attempt_id: int
    text: str


class Lose(Command, frozen=True):
    """These attempts' runner is gone."""

    attempt_ids: list[int]


class Abort(Command, frozen=True):
    """Deciding an input raised where it never should, so the flow fails loudly and does not hang."""

    message: str
    traceback: str
