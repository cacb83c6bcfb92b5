"""CEL expressions and `{{ }}` templates. No other module touches the CEL library.

- The library crashes on very long sources, so length and the nesting of macros are checked at submit.
  `evaluate` trusts that they were.
- It has no cost limit, so an expression that could be costly runs in the form that `metering` gives it.
- It converts its whole context on each call, so only the names that an expression uses are looked up.
- Its maps come back in random order, so results have their keys sorted.
"""

import base64
import json
import math
import re
from collections.abc import Container, Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING

from phaseline.bridge.costs import TooCostly
from phaseline.bridge.limits import Limits
from phaseline.bridge.values import Json, as_text
from phaseline.orchestrator.core.metering import STRING, Metered, Run

if TYPE_CHECKING:
    from cel.cel import Program

MAX_MACRO_DEPTH = 3
MAX_TEXT_CHARS = Limits().max_value_bytes

_STRING_OR_COMMENT = re.compile(rf"{STRING}|//[^\n]*", re.DOTALL)
_STRING_OR_BRACE = re.compile(rf"{STRING}|[{{}}]", re.DOTALL)
_MACRO_OR_BRACKET = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|filter|map)\s*\(|[()]")
_LETTER = r"(?:[\w-]|[^\x00-\x7f])"
_WOULD_BE_NAME = re.compile(rf"(?<![\w.])(?:vars\.)?({_LETTER}+)((?:\.\w+)*)")
_READS_AS_WRITTEN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9-]*")


class ExpressionError(Exception):
    """An expression or template is wrong, or could not be evaluated. The message names it and the cause."""


def evaluate(source: str, scope: Mapping[str, Json]) -> Json:
    """The value of an expression, as plain JSON."""
    context = {}
    for name in names_in(source):
        try:
            context[name] = scope[name]
        except KeyError:
            continue  # A macro's own variable, a type's name, or a mistake that the library reports.
    try:
        return _plain(_execute(source, context))
    except TooCostly as error:
        raise _error(source, f"{error}; do this work in a skill") from None
    except BaseException as error:
        # A panic in the library is not an Exception, and must not take the engine down.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise _error(source, f"failed: {_cause(error, context)}") from None


def holds(source: str, scope: Mapping[str, Json]) -> bool:
    """Whether a condition is true. Any other value than true or false is an error."""
    value = evaluate(source, scope)
    if not isinstance(value, bool):
        raise _error(source, f"must give true or false, but gave {_clipped(json.dumps(value, ensure_ascii=False))}")
    return value


def render(template: str, scope: Mapping[str, Json]) -> Json:
    """The value of a template that is one `{{ expression }}`, and the text of any other."""
    if is_one_expression(template):
        return evaluate(_split(template)[1], scope)
    return render_text(template, scope)


def render_text(template: str, scope: Mapping[str, Json]) -> str:
    """A template with its expressions filled in. Values other than strings are written as JSON."""
    texts = []
    chars = 0
    for index, piece in enumerate(_split(template)):
        texts.append(as_text(evaluate(piece, scope)) if index % 2 else piece)
        chars += len(texts[-1])
        if chars > MAX_TEXT_CHARS:
            raise ExpressionError(f"the template `{_clipped(template)}` gives more than {MAX_TEXT_CHARS:,} characters")
    return "".join(texts)


def render_texts(templates: list[str] | str, scope: Mapping[str, Json], what: str) -> list[str]:
    """Each template gives a text, or a list of them."""
    texts: list[Json] = []
    for template in [templates] if isinstance(templates, str) else templates:
        value = render(template, scope)
        texts += value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in texts):
            raise ExpressionError(f"expected the {what} {template} to give a text or a list of texts")
    return texts


def names_in(source: str) -> list[str]:
    return _compiled(source)[1]


def is_one_expression(template: str) -> bool:
    pieces = _split(template)
    return len(pieces) == 3 and not pieces[0] and not pieces[2]


def expressions_in(template: str) -> tuple[str, ...]:
    return _split(template)[1::2]


def check_expression(source: str, variables: Container[str], limits: Limits) -> None:
    """Raise `ExpressionError` for what can be known to be wrong before a flow runs."""
    if len(source) > limits.max_expression_chars:
        raise ExpressionError(limits.exceeded("max_expression_chars", f"an expression of {len(source):,} characters"))
    code = _STRING_OR_COMMENT.sub('""', source)
    for match in _WOULD_BE_NAME.finditer(code):
        word, fields = match.groups()
        for name in reversed(list(accumulate(word.lstrip("-").split("-"), "{}-{}".format))):
            if name in variables and not _READS_AS_WRITTEN.fullmatch(name):
                spelling = f"vars[{json.dumps(name, ensure_ascii=False)}]{fields if word.endswith(name) else ''}"
                raise _error(source, f'cannot name the variable "{name}" directly; write {spelling}')
    if _macro_depth(code) > MAX_MACRO_DEPTH:
        raise _error(source, f"nests macros such as map and filter more than {MAX_MACRO_DEPTH} deep")
    _compiled(source)


def _macro_depth(code: str) -> int:
    depths = [0]
    deepest = 0
    for token in _MACRO_OR_BRACKET.findall(code):
        if token != ")":
            depths.append(depths[-1] + (token != "("))
            deepest = max(deepest, depths[-1])
        elif len(depths) > 1:
            depths.pop()
    return deepest


@lru_cache(maxsize=4096)
def _compiled(source: str) -> tuple["Program", list[str]]:
    from cel.cel import compile as compile_cel

    try:
        program = compile_cel(source)
    except ValueError as error:
        raise _error(source, f"is not valid: {_syntax_cause(source, str(error))}") from None
    return program, program.variables()


@lru_cache(maxsize=4096)
def _metered(source: str) -> tuple["Program", Metered | None]:
    metered = Metered(source)
    return (_compiled(source)[0], None) if metered.is_cheap else (_compiled(metered.source)[0], metered)


def _execute(source: str, context: dict[str, Json]) -> object:
    program, metered = _metered(source)
    if metered is None:
        return program.execute(context)
    from cel.cel import Context

    run = Run(metered, context)
    try:
        return program.execute(Context(context, run.functions()))
    finally:
        if run.failure:
            raise run.failure


def _syntax_cause(source: str, message: str) -> str:
    code = _STRING_OR_COMMENT.sub('""', source)
    if not code.strip():
        return "it is empty"
    if code.lstrip().startswith("{{"):
        return "this key takes a bare expression, without {{ }}"
    if re.search("[“”‘’]", code):
        return "it has curly quotes; use straight ones"
    if not code.isascii():
        return 'outside quotes only ASCII is allowed; write other names as vars["name"] or value["field"]'
    match = re.search(r"ERROR: <input>:(\d+):(\d+): (?:Syntax error: )?(.*?)(?: expecting .*)?$", message, re.MULTILINE)
    if match is None:
        return _clipped(message.rpartition("': ")[2])
    line, column, cause = match.groups()
    if "<EOF>" in cause:
        return "it ends too early"
    cause = re.sub("^(mismatched input|extraneous input|token recognition error at:)", "unexpected", cause)
    return f"{_clipped(cause)} at " + (f"column {column}" if line == "1" else f"its line {line}, column {column}")


def _cause(error: BaseException, context: Mapping[str, Json]) -> str:
    message = str(error)
    if isinstance(error, KeyError):
        return f"there is no key {message}"
    if undefined := re.match(r"Undefined variable or function: '(.*?)'", message):
        return f'there is no variable "{undefined[1]}", nor a function of that name for these arguments'
    if message.startswith("No such overload"):
        nulls = "".join(f"; {name} is null" for name, value in context.items() if value is None)
        return "an operator, field or function does not fit the types of its values" + (
            nulls or "; to mix types, convert with int(), double() or string()"
        )
    return message[:300]


@lru_cache(maxsize=1024)
def _split(template: str) -> tuple[str, ...]:
    """Text and expressions in turn, starting and ending with text."""
    pieces: list[str] = []
    position = 0
    while (start := template.find("{{", position)) >= 0:
        end = _closing(template, start + 2)
        pieces += [template[position:start], template[start + 2 : end].strip()]
        position = end + 2
    return (*pieces, template[position:])


def _closing(template: str, start: int) -> int:
    """Where an expression ends. Its own strings and maps may hold `}}` too."""
    depth = 0
    for token in _STRING_OR_BRACE.finditer(template, start):
        if depth <= 0 and template.startswith("}}", token.start()):
            return token.start()
        depth += {"{": 1, "}": -1}.get(token[0], 0)
    advice = "close it with }}, or write literal braces as {{ '{{' }}"
    raise ExpressionError(f"the template `{_clipped(template[start - 2 :])}` is not closed; {advice}")


def _plain(value: object) -> Json:
    match value:
        case float() if not math.isfinite(value):
            raise ValueError(f"it gives {value}, which JSON cannot hold")
        case None | str() | int() | float():
            return value
        case list():
            return [_plain(item) for item in value]
        case dict():
            by_text = {as_text(key): item for key, item in value.items()}
            if len(by_text) < len(value):
                raise ValueError("it gives a map in which two keys are the same once written as strings")
            return {key: _plain(by_text[key]) for key in sorted(by_text)}
        case datetime():
            return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
        case timedelta():
            return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
        case bytes():
            return base64.b64encode(value).decode()
    raise ValueError(f"it gives {value}, which JSON cannot hold")


def _clipped(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}..."


def _error(source: str, problem: str) -> ExpressionError:
    return ExpressionError(f"the expression `{_clipped(source)}` {problem}")
