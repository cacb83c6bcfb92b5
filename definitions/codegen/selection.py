"""Find the tables that a request is about."""

import re
from collections import defaultdict
from collections.abc import Iterable

from phaseline.definitions.codegen.schema import BadInput, Schema
from phaseline.definitions.codegen.words import forms, split, squash, terms

_EVERYTHING = re.compile(r"\b(everything|(all|every|whole|entire) (the )?(tables?|schema|database))\b", re.IGNORECASE)
# Words that a request holds whatever it is about. They can name a table, but not a column or a part of a name.
_COMMON_WORDS = (
    "a all an and api app at build by code create crud data database delete for from generate id in is list make "
    "manage me name need new of on or please read rest service table that the their to update want with"
)
_COMMON = set(_COMMON_WORDS.split())
_LONGEST_NAME_TERMS = 24

Hint = tuple[str, str, str]  # Words to look for, the table that they point to, and why.


def select_tables(schema: Schema, request: str) -> dict[str, str]:
    """Return the chosen tables in the schema's order, each with the reason for choosing it."""
    if not request.strip() or _EVERYTHING.search(request):
        return dict.fromkeys(schema.tables, "all tables are wanted")

    reasons = _mentioned(schema, request)
    if not reasons:
        raise BadInput(f"the request {request!r} names no table or column. The tables are: {', '.join(schema.tables)}")

    queue = list(reasons)
    for name in queue:
        for key in schema.tables[name].foreign_keys:
            if key.parent not in reasons:
                reasons[key.parent] = f"{name} refers to it"
                queue.append(key.parent)
    return {name: reasons[name] for name in schema.tables if name in reasons}


def _mentioned(schema: Schema, request: str) -> dict[str, str]:
    names = [(name, name, "the request names it") for name in schema.tables]
    parts = [(word, name, f"the request mentions {word}") for name in schema.tables for word in split(name)]
    columns = [
        (column, table.name, f"the request names its column {column}")
        for table in schema.tables.values()
        for column in table.columns
    ]
    return _match(terms(request), names, [hint for hint in parts + columns if squash(hint[0]) not in _COMMON])


def _match(words: list[str], names: list[Hint], weaker: list[Hint]) -> dict[str, str]:
    """Match the longest phrases first and use each word once, so "invoice lines" does not also mean "lines"."""
    indexes = [_index(names), _index(weaker)]
    reasons: dict[str, str] = {}
    for length in range(_LONGEST_NAME_TERMS, 0, -1):
        for start in range(len(words) - length + 1):
            phrase = words[start : start + length]
            if not all(phrase):
                continue
            wanted = sorted(forms("".join(phrase)))
            named, hinted = ([hint for form in wanted for hint in index.get(form, [])] for index in indexes)
            for _, table, reason in named or hinted:
                reasons.setdefault(table, reason)
                words[start : start + length] = [""] * length
    return reasons


def _index(hints: Iterable[Hint]) -> dict[str, list[Hint]]:
    index = defaultdict(list)
    for hint in hints:
        for form in forms(squash(hint[0])):
            index[form].append(hint)
    return index
