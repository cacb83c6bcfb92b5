"""The stream of a definition. Its versions are 1, 2, 3 ..., and no two in a row have the same content."""

import msgspec
from msgspec import Struct

from phaseline.bridge.values import Json
from phaseline.orchestrator.core.plan import Plan
from phaseline.orchestrator.core.streams import Record, Summary


class Submit(Struct, frozen=True):
    source: Json
    plan: Plan
    digest: str


class DefinitionSubmitted(Record, frozen=True, tag="definition_submitted"):
    version: int
    digest: str
    source: Json
    plan: Plan


class Versioned(Struct):
    version: int = 0
    digest: str = ""


def stream_id(definition_id: str) -> str:
    return f"{Definitions.namespace}/{definition_id}"


class Definitions:
    namespace = "definition"
    snapshot_format = 1

    def blank(self, stream_id: str) -> Versioned:
        return Versioned()

    def decide(self, state: Versioned, command: Submit, now_ms: int) -> list[DefinitionSubmitted]:
        if command.digest == state.digest:
            return []
        event = DefinitionSubmitted(state.version + 1, command.digest, command.source, command.plan)
        self.evolve(state, event, now_ms)
        return [event]

    def evolve(self, state: Versioned, event: DefinitionSubmitted, time_ms: int) -> None:
        state.version, state.digest = event.version, event.digest

    def summarize(self, state: Versioned) -> Summary:
        return Summary()

    def thaw(self, snapshot: bytes) -> Versioned:
        return msgspec.json.decode(snapshot, type=Versioned)
