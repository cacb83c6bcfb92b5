"""From a declarative tool and its arguments to a request.

Templates are filled in one pass, so an argument is never read as a template, and each value is escaped for its place.
"""

import json
import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from yarl import URL

from phaseline.bridge.values import Json
from phaseline.executors.tools.documents import BASE_URL, PLACEHOLDER, HttpTool
from phaseline.executors.tools.tool import ToolError

_IN_URL = "/?&=:@!$'()*+,;%"
_IN_HEADER = string.punctuation + " "


@dataclass(frozen=True)
class Request:
    method: str
    url: URL
    headers: dict[str, str]
    body: bytes | None


def origin_of(tool: HttpTool, config: Mapping[str, Json]) -> URL:
    """No argument has a part in it. Raises `ValueError`."""
    return URL(_split(tool.url, config)[0]).origin()


def request_for(tool: HttpTool, arguments: dict[str, Json], config: Mapping[str, Json], key: str) -> Request:
    given = {each.name: each.default for each in tool.parameters}
    given |= {name: value for name, value in arguments.items() if value is not None}

    def value_of(found: re.Match[str]) -> Json:
        return key if found[1] is None else (given if found[1] == "args" else config)[found[2]]

    def placed(place: str) -> dict[str, Json]:
        names = (each.name for each in tool.parameters if tool.place_of(each) == place)
        return {name: given[name] for name in names if given[name] is not None}

    headers = {name: _filled(text, value_of) for name, text in tool.headers.items()} | placed("header")
    texts = {name: quote(_text(value), safe=_IN_HEADER).strip() for name, value in headers.items() if value is not None}
    body, has_body = _filled(tool.body, value_of), tool.body is not None
    if any(tool.place_of(each) == "body" for each in tool.parameters):
        body, has_body = (body or {}) | placed("body"), True
    data = None
    if has_body:
        is_form = tool.body_type == "form"
        data = (_query(body) if is_form else json.dumps(body, ensure_ascii=False)).encode()
        if "content-type" not in map(str.lower, texts):
            texts["Content-Type"] = "application/x-www-form-urlencoded" if is_form else "application/json"
    return Request(tool.method, _url(tool, config, value_of, placed("query")), texts, data)


def _split(template: str, config: Mapping[str, Json]) -> tuple[str, str]:
    """A URL's fixed start, and the template of the rest."""
    if found := BASE_URL.match(template):
        return str(config[found[1]]).rstrip("/"), template[found.end() :]
    start = re.match(r"[^/]*//[^/?]*", template)
    assert start
    return start[0], template[start.end() :]


def _url(
    tool: HttpTool,
    config: Mapping[str, Json],
    value_of: Callable[[re.Match[str]], Json],
    more: dict[str, Json],
) -> URL:
    start, rest = _split(tool.url, config)
    for each in tool.parameters:
        if tool.place_of(each) == "path":
            rest = rest.replace(f"{{{each.name}}}", f"{{{{args.{each.name}}}}}")
    path, _, query = rest.partition("?")
    segments = [_escaped(segment, value_of) for segment in path.split("/")]
    for template, segment in zip(path.split("/"), segments, strict=True):
        if template != segment and segment in (None, "", ".", ".."):  # Each would name another resource.
            raise ToolError(f'{template} is part of the path, so it cannot be absent, empty, "." or ".."')
    pairs = [_escaped(pair, value_of) for pair in query.split("&")]
    base = URL(start)
    whole_query = "&".join(filter(None, [base.raw_query_string, *pairs, _query(more)]))
    whole_path = (base.raw_path.rstrip("/") if path else base.raw_path) + "/".join(map(str, segments))
    return URL(f"{base.origin()}{whole_path}{'?' * bool(whole_query)}{whole_query}", encoded=True)


def _escaped(template: str, value_of: Callable[[re.Match[str]], Json]) -> str | None:
    """None if it holds an argument that was left out."""
    pieces, end = [], 0
    for found in PLACEHOLDER.finditer(template):
        if (value := value_of(found)) is None:
            return None
        pieces += [quote(template[end : found.start()], safe=_IN_URL), quote(_text(value), safe="")]
        end = found.end()
    return "".join(pieces) + quote(template[end:], safe=_IN_URL)


def _filled(template: Json, value_of: Callable[[re.Match[str]], Json]) -> Json:
    """A text that is one placeholder keeps its value's type. A key whose argument was left out is dropped."""
    if isinstance(template, dict):
        filled = {name: _filled(each, value_of) for name, each in template.items()}
        return {name: value for name, value in filled.items() if value is not None or template[name] is None}
    if isinstance(template, list):
        return [_filled(each, value_of) for each in template]
    if not isinstance(template, str):
        return template
    if whole := PLACEHOLDER.fullmatch(template):
        return value_of(whole)
    return PLACEHOLDER.sub(lambda found: _text(value_of(found)), template)


def _query(values: dict[str, Json]) -> str:
    """A list repeats its name."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
    return urlencode([(name, _text(each)) for name, value in lists.items() for each in value], quote_via=quote)


def _text(value: Json) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
