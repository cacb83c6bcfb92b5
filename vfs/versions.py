"""A map that remembers its past, by the journal position of each change.

Versions are only ever appended. So a snapshot is just a position: it costs nothing, never changes, and may be
read from a skill's thread while the engine goes on writing.
"""

from bisect import bisect_right
from operator import attrgetter
from typing import Generic, TypeVar

from msgspec import UNSET, Struct, UnsetType

Value = TypeVar("Value")

_SEQ = attrgetter("seq")


class Version(Struct, Generic[Value], frozen=True):
    seq: int
    value: Value | UnsetType = UNSET
    """Unset when the key was removed."""


class Versions(Struct, Generic[Value]):
    by_key: dict[str, list[Version[Value]]] = {}

    def get(self, key: str, seq: int) -> Value | UnsetType:
        versions = self.by_key.get(key, ())
        count = bisect_right(versions, seq, key=_SEQ)
        return versions[count - 1].value if count else UNSET

    def put(self, key: str, value: Value | UnsetType, seq: int) -> None:
        self.by_key.setdefault(key, []).append(Version(seq, value))

    def at(self, seq: int) -> dict[str, Value]:
        return {key: value for key in list(self.by_key) if (value := self.get(key, seq)) is not UNSET}

    def restore(self, past_seq: int, seq: int) -> None:
        """Make every key, from `seq` on, what it was at `past_seq`."""
        for key, versions in self.by_key.items():
            if versions[-1].seq > past_seq:
                versions.append(Version(seq, self.get(key, past_seq)))
