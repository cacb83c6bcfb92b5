"""A declarative tool set as it is written and stored, and all that can be wrong with one."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

import jsonpath_rfc9535
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from phaseline.bridge.durations import parse_duration_ms
from phaseline.bridge.faults import Fault, did_you_mean, format_path
from phaseline.bridge.names import TOOL_NAME, name_fault
from phaseline.bridge.schemas import schema_faults, schema_flaws
from phaseline.bridge.values import Json
from phaseline.executors.tools.secrets import sounds_secret

PLACEHOLDER = re.compile(r"\{\{\s*(?:(args|config)\.([^{}]+?)|idempotencyKey)\s*\}\}")
BASE_URL = re.compile(r"\{\{\s*config\.([^{}]+?)\s*\}\}(?=[/?]|$)")

_LITERAL_ORIGIN = re.compile(r"https?://[^/?#@{}\\\s]+(?=[/?]|$)", re.I)
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_OWN_HEADERS = ("host", "content-length", "transfer-encoding")

_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Upper = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)


def _duration(value: Json) -> int:
    if (duration_ms := parse_duration_ms(value)) <= 0:
        raise ValueError("expected a time above 0")
    return duration_ms


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True, frozen=True, defer_build=True)


class Parameter(_Part):
    name: str = Field(min_length=1)
    type: Annotated[Literal["string", "integer", "number", "boolean", "array", "object"], _Lower] | None = Field(
        None, description="Default: string, unless there is a schema"
    )
    required: bool = False
    place: Annotated[Literal["path", "query", "header", "body"], _Lower] | None = Field(None, alias="in")
    description: str | None = None
    enum: list[Any] | None = None
    default: Any = None
    value_schema: dict[str, Any] | None = Field(None, alias="schema", description="Further JSON Schema keywords")

    @property
    def json_schema(self) -> dict[str, Json]:
        kind = self.type or (None if self.value_schema else "string")
        own = {"type": kind, "description": self.description, "enum": self.enum, "default": self.default}
        return (self.value_schema or {}) | {key: value for key, value in own.items() if value is not None}


class HttpTool(_Part):
    name: str
    description: str = ""
    type: Annotated[Literal["http"], _Lower] = "http"
    method: Annotated[Literal["GET", "POST", "PUT", "PATCH", "DELETE"], _Upper] = "GET"
    url: str
    headers: dict[str, str] = {}
    body: Any = None
    body_type: Annotated[Literal["json", "form"], _Lower] = "json"
    parameters: list[Parameter] = []
    response_mapping: str | None = Field(None, description="A JSONPath")
    effect: Annotated[Literal["RETRYABLE", "ONCE"], _Upper] = "RETRYABLE"
    timeout: Annotated[int | str, BeforeValidator(_duration)] = "30s"

    @property
    def json_schema(self) -> dict[str, Json]:
        properties = {each.name: each.json_schema for each in self.parameters}
        required = [each.name for each in self.parameters if each.required and each.default is None]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    @cached_property
    def templates(self) -> list[tuple[tuple[str | int, ...], str]]:
        return [(("url",), self.url), *_texts(self.headers, ("headers",)), *_texts(self.body, ("body",))]

    def names(self, source: str) -> set[str]:
        """Of the `args` or the `config` that its templates use."""
        return {name for _, text in self.templates for used, name in PLACEHOLDER.findall(text) if used == source}

    def place_of(self, parameter: Parameter) -> str | None:
        """Where a parameter goes, unless a template places it."""
        if parameter.name in self.names("args"):
            return None
        if parameter.place is None and f"{{{parameter.name}}}" in self.url:
            return "path"
        return parameter.place or ("query" if self.method in ("GET", "DELETE") else "body")


class ToolSetDocument(_Part):
    """A declarative tool set."""

    tool_set_name: str
    description: str = ""
    tools: list[HttpTool] = Field(min_length=1)

    @property
    def credentials(self) -> set[str]:
        """The settings that it sends in a header such as `Authorization`."""
        texts = [text for each in self.tools for name, text in each.headers.items() if sounds_secret(name)]
        return {name for text in texts for source, name in PLACEHOLDER.findall(text) if source == "config"}


Flaw = tuple[tuple[str | int, ...], str]

_KEYS = [field.alias or "" for part in (Parameter, HttpTool, ToolSetDocument) for field in part.model_fields.values()]


def flaws_of(value: Json) -> list[Flaw]:
    try:
        document = ToolSetDocument.model_validate(value)
    except ValidationError as error:
        return [(each["loc"], _reason(each["type"], each["loc"], each["msg"])) for each in error.errors()]
    flaws: list[Flaw] = [(("toolSetName",), fault)] if (fault := name_fault(document.tool_set_name)) else []
    flaws += [(("tools",), f"two tools have the name {name}") for name in _repeated(document.tools)]
    for number, each in enumerate(document.tools):
        found = [*_tool_flaws(each), *_template_flaws(each), *_parameter_flaws(each)]
        flaws += [(("tools", number, *path), message) for path, message in found]
    return flaws


def as_fault(flaw: Flaw, line: int | None = None) -> Fault:
    return Fault(format_path(flaw[0]), flaw[1], line)


def _reason(kind: str, path: tuple[str | int, ...], message: str) -> str:
    if kind == "extra_forbidden":
        return f"unknown key{did_you_mean(str(path[-1]), _KEYS)}"
    message = message.removeprefix("Value error, ")
    return "expected a JSON object" if kind == "model_type" else message[0].lower() + message[1:]


def _tool_flaws(tool: HttpTool) -> Iterator[Flaw]:
    if not TOOL_NAME.fullmatch(tool.name):
        yield ("name",), "models take only ASCII letters, digits, _ and - in a name, up to 64"
    if not (BASE_URL.match(tool.url) or _LITERAL_ORIGIN.match(tool.url)) or "#" in tool.url:
        yield ("url",), "expected it to start with {{config.BaseUrl}} or a literal http(s)://host, and to have no #"
    for name, text in tool.headers.items():
        if not _HEADER_NAME.fullmatch(name) or name.lower() in _OWN_HEADERS or not text.isprintable():
            yield ("headers", name), "this header cannot be sent"
    try:
        jsonpath_rfc9535.compile(tool.response_mapping or "$")
    except (jsonpath_rfc9535.JSONPathError, RecursionError) as error:
        yield ("responseMapping",), f"expected a JSONPath such as $.items: {str(error).splitlines()[0]}"
    if tool.body_type == "form" and not isinstance(tool.body, dict | None):
        yield ("body",), "a form's body is an object"


def _template_flaws(tool: HttpTool) -> Iterator[Flaw]:
    known = [each.name for each in tool.parameters]
    for path, text in tool.templates:
        if "{{" in PLACEHOLDER.sub("", text):
            yield path, "expected only {{args.NAME}}, {{config.NAME}} or {{idempotencyKey}} between {{ and }}"
        for source, name in PLACEHOLDER.findall(text):
            if source == "args" and name not in known:
                yield path, f'there is no parameter "{name}"{did_you_mean(name, known)}'
    for name in re.findall(r"\{([^{}]*)\}", PLACEHOLDER.sub("", tool.url).replace("{{", "")):
        if not any(each.name == name and tool.place_of(each) == "path" for each in tool.parameters):
            yield ("url",), f'there is no path parameter "{name}"{did_you_mean(name, known)}'


def _parameter_flaws(tool: HttpTool) -> Iterator[Flaw]:
    yield from ((("parameters",), f"two parameters have the name {name}") for name in _repeated(tool.parameters))
    for number, each in enumerate(tool.parameters):
        path, place = ("parameters", number), tool.place_of(each)
        if place == "path" and f"{{{each.name}}}" not in tool.url:
            yield path, f"the url has no {{{each.name}}}"
        if place == "header" and (not _HEADER_NAME.fullmatch(each.name) or each.name.lower() in _OWN_HEADERS):
            yield path, "this header cannot be sent"
        if place == "header" and each.name.lower() in map(str.lower, tool.headers):
            yield path, "the tool sets this header itself"
        if place == "body" and not isinstance(tool.body, dict | None):
            yield path, "the body is no object, so it must place this parameter with {{args.NAME}}"
        yield from (((*path, *inner), message) for inner, message in _value_flaws(each))


def _value_flaws(parameter: Parameter) -> Iterator[Flaw]:
    """A default is sent unchecked, and a choice of another type than the parameter's could never be made."""
    if flaws := schema_flaws(parameter.json_schema):
        yield from ((("schema", *path), message) for path, message in flaws)
        return
    values = {("enum", number): each for number, each in enumerate(parameter.enum or ())}
    for path, value in [*values.items(), (("default",), parameter.default)]:
        if value is not None:
            yield from ((path, each.message) for each in schema_faults(parameter.json_schema, value, ""))


def _repeated(parts: list[HttpTool] | list[Parameter]) -> list[str]:
    return [name for name, count in Counter(each.name for each in parts).items() if count > 1]


def _texts(value: Json, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(each, (*path, key))
