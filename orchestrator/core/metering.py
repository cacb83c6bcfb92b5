"""Bounds the cost of a CEL expression, which the library cannot do, by rewriting it to report to a meter.

- Outside its macros, an expression runs each part once. So its cost follows from the values that it reads, and is
  paid before it runs. The body of a macro pays the same way before each item.
- The library's `map` and `filter` copy their result at every item. Here they become an `all` that hands items over.
- The library compiles the regex of `matches` at every call, so that goes to the meter too.
- The library logs and wraps what a function raises. So a function stores its failure, and every loop then ends.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from phaseline.bridge.costs import BadPattern, Meter, TooCostly, weight
from phaseline.bridge.values import Json

STRING = (
    r"""(?<![A-Za-z0-9_])[bB]?[rR](?:"{3}.*?"{3}|'{3}.*?'{3}|"[^"\n]*"|'[^'\n]*')"""
    r"""|"{3}(?:\\.|[^\\])*?"{3}|'{3}(?:\\.|[^\\])*?'{3}|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
)
_TOKEN = re.compile(rf"//[^\n]*|(?:[bB](?=['\"]))?(?:{STRING})|\w+|\S", re.DOTALL)
_PLAIN_KEY = re.compile(r"""'[^'\\]*'|"[^"\\]*\"""")

_FREE_COPIES = 6
"""How often an expression may copy its variables before that counts against it."""
_INNER_COPY = 1 / 4
"""What a copy inside the library costs, against one that reaches Python."""

_SEARCH = "{macro}({name}, _next({number}, {name}) ? ({0}) : {stop})"
_COLLECT = "all({name}, _next({number}, {name}) ? (({0}) ? _keep({number}{1}) : true) : false)._take({number})"
_ARGUMENTS = {"all": [2], "exists": [2], "exists_one": [2], "existsOne": [2], "filter": [2], "map": [2, 3]}


@dataclass(eq=False)
class _Read:
    """A name with the fields and indexes after it. A key of None is known only at run time."""

    name: str
    keys: list[str | None]
    use: str
    """The token that takes the value: `size`, `has` and `in` look at it without passing it on."""
    depth: int
    body: "_Body"


@dataclass(eq=False)
class _Body:
    """What one macro runs for each item, or the whole expression, apart from the bodies inside it."""

    name: str = ""
    outer: "_Body | None" = None
    chars: int = 0
    joins: int = 0
    reads: list[_Read] = field(default_factory=list)
    bound: list[_Read] = field(default_factory=list)
    """The reads of its variable, in inner bodies too. For the whole expression, those of the flow's variables."""
    inner: list["_Body"] = field(default_factory=list)


class Metered:
    """An expression of valid syntax. `source` is what to run in its place, with the functions of a `Run`."""

    def __init__(self, source: str) -> None:
        matches = [match for match in _TOKEN.finditer(source) if not match[0].startswith("//")]
        self._tokens = [match[0] for match in matches] + [""] * 3
        self._spaces = [" " * source[match.end() : match.end() + 1].isspace() for match in matches]
        self._at = 0
        self.bodies = [whole := _Body()]
        self.source = self._argument(whole, 0)
        names = [read.name for read in whole.reads]
        copies = max(map(names.count, names), default=0) * (1 + whole.joins * _INNER_COPY)
        self.is_cheap = not whole.inner and "matches" not in self._tokens and copies <= _FREE_COPIES
        """Whether it copies its variables so few times that it needs no meter."""

    def _argument(self, body: _Body, depth: int) -> str:
        """Rewrite the tokens up to the next comma or closing bracket."""
        text = ""
        while (token := self._tokens[self._at]) not in ("", ",", ")", "]", "}"):
            is_member, is_call = self._tokens[self._at - 1] == ".", self._tokens[self._at + 1] == "("
            if token.isidentifier() and not is_member and not is_call:
                self._note_read(body, depth)
            body.chars += len(token)
            body.joins += token == "+"
            space = self._spaces[self._at]
            self._at += 1
            if token in _ARGUMENTS and is_member and is_call:
                text += self._macro(token, body, depth)
            elif token in ("(", "[", "{"):
                text += token + ",".join(self._arguments(body, depth + 1)) + self._tokens[self._at - 1] + " "
            else:
                text += ("_matches" if token == "matches" and is_call else token) + space
        return text

    def _arguments(self, body: _Body, depth: int) -> list[str]:
        """Rewrite the tokens up to a closing bracket, and pass it."""
        arguments = []
        while True:
            arguments.append(self._argument(body, depth))
            self._at += 1
            if self._tokens[self._at - 1] != ",":
                return arguments

    def _macro(self, macro: str, outer: _Body, depth: int) -> str:
        self._at += 1
        name = self._argument(_Body(), 0).strip("(). ")
        self._at += 1
        if self._tokens[self._at - 1] != ",":
            return f"{macro}({name})"  # No macro, but a function that the library does not have.
        number, body = len(self.bodies), _Body(name, outer)
        self.bodies.append(body)
        outer.inner.append(body)
        parts = self._arguments(body, depth + 1)
        if len(parts) + 1 not in _ARGUMENTS[macro]:
            return f"{macro}({name}, {', '.join(parts)})"
        if macro not in ("filter", "map"):
            return _SEARCH.format(*parts, macro=macro, name=name, number=number, stop=str(macro == "exists").lower())
        if macro == "filter":
            return _COLLECT.format(parts[0], "", name=name, number=number)
        return _COLLECT.format(parts[0] if len(parts) == 2 else "true", f", {parts[-1]}", name=name, number=number)

    def _note_read(self, body: _Body, depth: int) -> None:
        tokens, start = self._tokens, self._at
        keys: list[str | None] = []
        end = start + 1
        while True:
            if tokens[end] == "." and tokens[end + 2] != "(":
                keys.append(tokens[end + 1])
                end += 2
            elif tokens[end] == "[" and _PLAIN_KEY.fullmatch(tokens[end + 1]) and tokens[end + 2] == "]":
                keys.append(tokens[end + 1][1:-1])
                end += 3
            else:
                break
        if tokens[end] == "[":
            keys.append(None)
        use = ""
        if tokens[end : end + 3] == [".", "size", "("]:
            use = "size"
        elif tokens[start - 1] == "(" and tokens[end] == ")":
            use = tokens[start - 2]
        elif tokens[start - 1] == "in" and tokens[end] not in (".", "[", "+"):
            use = "in"
        read = _Read(tokens[start], keys, use, depth, body)
        body.reads.append(read)
        while body.outer and body.name != read.name:
            body = body.outer
        body.bound.append(read)


class Run:
    """One evaluation. Raises `TooCostly` at once if what lies outside the macros is."""

    def __init__(self, metered: Metered, variables: Mapping[str, Json]) -> None:
        self.failure: Exception | None = None
        self._bodies = metered.bodies
        self._prices: dict[_Read, float] = {}
        self._current: dict[_Body, tuple[object, int]] = {}
        self._kept: dict[_Body, list[object]] = {}
        weights = _Weights()
        self._meter = Meter(_FREE_COPIES * sum(map(weights.of, variables.values())))
        for read in self._bodies[0].bound:
            self._prices[read] = _price(read, variables.get(read.name), weights)
        self._enter(self._bodies[0])

    def functions(self) -> dict[str, Callable[..., object]]:
        return {
            "_next": self._guarded(self._next, False),
            "_keep": self._guarded(self._keep, False),
            "_take": self._guarded(self._take, []),
            "_matches": self._guarded(self._matches, False),
        }

    def _guarded(self, function: Callable[..., object], after_failure: object) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            if self.failure is None:
                try:
                    return function(*arguments)
                except (TooCostly, BadPattern, TypeError, LookupError) as error:
                    self.failure = error
            return after_failure

        return call

    def _enter(self, body: _Body) -> None:
        steps = body.chars / 32 * (1 + body.joins)
        for read in body.reads:
            steps += self._prices[read]
        self._meter.spend(steps)
        for inner in body.inner:
            self._kept[inner] = []

    def _next(self, number: int, item: object) -> bool:
        body, weights = self._bodies[number], _Weights()
        self._meter.spend(4 + len(body.bound) + weights.of(item))
        self._current[body] = item, weights.of(item)
        for read in body.bound:
            self._prices[read] = _price(read, item, weights)
        self._enter(body)
        return True

    def _keep(self, number: int, *mapped: object) -> bool:
        body = self._bodies[number]
        item, heft = (mapped[0], weight(mapped[0])) if mapped else self._current[body]
        self._meter.spend(heft * (1 + len(mapped) + (body.outer or body).joins * _INNER_COPY))
        self._kept[body].append(item)
        return True

    def _take(self, _: bool, number: int) -> list[object]:
        return self._kept.pop(self._bodies[number])

    def _matches(self, *arguments: object) -> bool:
        match arguments:
            case (str(text), str(pattern)):
                return self._meter.matches(pattern, text)
        raise TypeError("matches takes a string and a regex")


class _Weights:
    """Weighs each value once. The values must outlive it."""

    def __init__(self) -> None:
        self._whole: dict[int, int] = {}
        self._heaviest: dict[int, int] = {}

    def of(self, value: object) -> int:
        if id(value) not in self._whole:
            self._whole[id(value)] = weight(value)
        return self._whole[id(value)]

    def of_heaviest_member(self, value: Any) -> int:
        if id(value) not in self._heaviest:
            members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
            self._heaviest[id(value)] = max(map(weight, members), default=1)
        return self._heaviest[id(value)]


def _price(read: _Read, value: object, weights: _Weights) -> float:
    """The library borrows a variable, but copies each member that it selects and each operand of `+`."""
    selected = 0
    heft = weights.of(value)
    for key in read.keys:
        if key is None:
            heft = weights.of_heaviest_member(value)
        else:
            value = value.get(key) if isinstance(value, dict) else None
            heft = weights.of(value)
        selected += heft
    if read.use == "in":
        return selected * _INNER_COPY + (0 if isinstance(value, dict) else heft / 100)
    if read.use in ("size", "has"):
        return (selected + (heft if isinstance(value, str) else 0)) * _INNER_COPY
    return heft + (selected + heft * (read.depth + read.body.joins)) * _INNER_COPY
