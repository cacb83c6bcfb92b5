"""JSON values: the only data that flows, skills and the journal exchange.

A value is checked and copied where it enters, so what the engine holds equals what a replay would read,
and no caller keeps a reference into it.
"""

import json
import math
from collections.abc import Mapping
from enum import Enum
from typing import Any, TypeAlias

import msgspec

from phaseline.bridge.limits import Limits
from phaseline.vfs.manifest import digest_of_bytes

Json: TypeAlias = Any

_LEAVES = frozenset({str, int, bool, type(None)})
_NESTS = frozenset({dict, list})
_PLAIN = _LEAVES | _NESTS | {float}
_FEW_NESTS = 64
_ESTIMATE_SLACK = 5
"""`is_small` takes a list of digits for less than this many times its size."""


class NotJson(ValueError):
    """A value has no JSON form."""


class PastLimit(NotJson):
    """A value is too large or too deep."""


def checked(value: object, what: str, limits: Limits) -> Json:
    """A private, plain copy of `value`, which may hold pydantic models. `what` names it in errors."""
    plain = value if _is_plain(value, what, limits) else _plain(value, limits.max_json_depth, what, limits)
    try:
        encoded = msgspec.json.encode(plain)
        if len(encoded) <= limits.max_value_bytes:
            return msgspec.json.decode(encoded)
    except (ValueError, TypeError, OverflowError, msgspec.MsgspecError) as error:
        raise NotJson(f"{what} is not JSON: {error}") from None
    raise PastLimit(limits.exceeded("max_value_bytes", f"{what}, of {len(encoded):,} bytes,"))


def _is_plain(value: object, what: str, limits: Limits) -> bool:
    """Most values are, and looking at a whole level at once shows that far more quickly than `_plain` would."""
    level: list[Any] = [value]
    repeats = 0
    for _ in range(limits.max_json_depth + 1):
        kinds = set(map(type, level))
        if kinds <= _LEAVES:
            # What holds one list many times over can be small in memory, and too large even to encode.
            if repeats and not is_small(value, _ESTIMATE_SLACK * limits.max_value_bytes):
                raise PastLimit(limits.exceeded("max_value_bytes", what))
            return True
        if not kinds <= _PLAIN:
            return False
        if float in kinds and not all(math.isfinite(each) for each in level if type(each) is float):
            return False
        nests = [each for each in level if type(each) in _NESTS]
        if (count := len(nests)) > _FEW_NESTS:  # Or a cycle would multiply at each level.
            nests = list(dict(zip(map(id, nests), nests, strict=True)).values())
            repeats += count - len(nests)
        level = [item for each in nests for item in (each.values() if type(each) is dict else each)]
        if len(level) > limits.max_value_bytes // 2:  # Each takes two bytes or more.
            raise PastLimit(limits.exceeded("max_value_bytes", f"{what}, with {len(level):,} items or more,"))
    return False


def _plain(value: object, depth_left: int, where: str, limits: Limits) -> Json:
    if type(value) in _LEAVES:
        return value
    if isinstance(value, (dict, list, tuple, Mapping)):
        if depth_left == 0:
            raise PastLimit(limits.exceeded("max_json_depth", f"the nesting at {where[:80]}"))
        if isinstance(value, (list, tuple)):
            return [_plain(item, depth_left - 1, f"{where}[{index}]", limits) for index, item in enumerate(value)]
        return {key: _plain(item, depth_left - 1, f"{where}.{key}", limits) for key, item in value.items()}
    if isinstance(value, float):
        if not math.isfinite(value):
            raise NotJson(f"{where} is {value}, which JSON cannot hold")
        return float(value)
    if isinstance(value, Enum):
        return _plain(value.value, depth_left, where, limits)
    if isinstance(value, str):
        return "".join([value, ""])  # A subclass's own __str__ may say something else.
    if hasattr(value, "__pydantic_serializer__") and not isinstance(value, type):
        return _plain(value.__pydantic_serializer__.to_python(value, mode="json"), depth_left, where, limits)
    raise NotJson(f"{where} has the type {type(value).__name__}, which is neither JSON nor a pydantic model")


def copied(value: Json) -> Json:
    """A deep copy of a value that is already checked."""
    return msgspec.json.decode(msgspec.json.encode(value))


def digest_of(value: object) -> str:
    """A digest that ignores the order of keys."""
    return digest_of_bytes(msgspec.json.encode(value, order="sorted"))


def is_small(value: Json, within: int) -> bool:
    """Whether its JSON takes about this many bytes or fewer. A large value costs no more to judge than a small one."""
    pending = [value]
    while pending and within >= 0:
        each = pending.pop()
        kind = type(each)
        within -= 8 + (len(each) if kind is str or kind in _NESTS else 0)
        if within >= 0 and kind in _NESTS:
            pending += [*each, *each.values()] if kind is dict else each
    return within >= 0


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
