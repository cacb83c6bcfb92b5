"""How long a server with 1 GB of address space takes to refuse each hostile input. It needs Linux."""

import http.client
import json
import os
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))  # deploy/ is no part of the installed package.

from deploy.local.process import HOST, Process, free_port

MIB = 1024 * 1024
FILE_BYTES = 64 * MIB
"""A file is refused when its stream passes the limit, so at the default this would time the disk."""

Request = tuple[str, bytes]


def submit(definition: str | dict[str, Any]) -> Request:
    text = definition if isinstance(definition, str) else json.dumps({"definitionId": "x", **definition})
    return "/v1/definitions", text.encode()


def waits(schema: Any = None, **config: Any) -> Request:
    activity = {"activityId": "a", "type": "WAIT", "config": {"duration": 1, **config}}
    return submit({"inputSchema": schema, "activities": [activity]})


def start(text: str = "{}", **variables: Any) -> Request:
    return "/v1/flows", f'{{"definitionId": "x", "input": {json.dumps(variables) if variables else text}}}'.encode()


def limits() -> Iterator[tuple[str, str, list[Request]]]:
    """Each case has a name, the words of its refusal, and requests of which the last is timed."""
    yield "definition past 4 MiB", "max_definition_bytes", [submit(" " * (4 * MIB + 1))]
    entries = [{"activityId": f"a{n}", "config": {"skillId": "s", "when": f"n > {n}"}} for n in range(10_001)]
    yield "10,001 activities, JSON", "max_activities", [submit({"activities": entries})]
    lines = "".join(f"- {json.dumps(entry)}\n" for entry in entries).replace('"', "")
    yield "10,001 activities, YAML", "max_activities", [submit(f"activities:\n{lines}")]
    yield "nesting of 65, input", "max_json_depth", [waits(), start('{"a":' * 65 + "1" + "}" * 65)]
    yield "nesting of 1,000,000, YAML", "max_json_depth", [submit("a: " + "[" * 1_000_000)]
    yield "expression of 2,001 characters", "max_expression_chars", [waits(when="1+" * 1000 + "1")]
    yield "input past 16 MiB, one text", "max_value_bytes", [waits(), start(a="a" * 16 * MIB)]
    yield "input past 16 MiB, numbers", "max_value_bytes", [waits(), start(a=[1234567] * 2 * MIB)]
    yield "input of 60 MiB, empty lists", "max_value_bytes", [waits(), start("[" + "[]," * 20 * MIB + "[]]")]
    form = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n%b\r\n--b--\r\n'
    yield "file past a limit of 64 MiB", "max_file_bytes", [waits(), ("/v1/flows", form % bytes(FILE_BYTES + 1))]
    yield "100,001 items", "max_items", [waits(forEach="a"), start(a=[0] * 100_001)]
    itself = {"activities": [{"activityId": "a", "type": "FLOW", "config": {"definitionId": "x"}}]}
    yield "children 17 deep", "max_child_depth", [submit(itself), start()]
    bomb = "n0: &n0 [a]\n" + "".join(f"n{n + 1}: &n{n + 1} [{f'*n{n}, ' * 9}]\n" for n in range(30))
    yield "YAML alias bomb", "aliases", [submit(bomb)]


def expressions() -> Iterator[tuple[str, str, list[Request]]]:
    for name, source in {
        "three nested macros": "l.all(a, l.all(b, l.all(c, true)))",
        "a list for each item": "l.map(a, l.map(b, b))",
        "doubling a text": "['ab']" + ".map(a, a + a)" * 60,
        "doubling a list": "[1]" + ".map(a, [a, a])" * 60,
        "900 copies of 1 MB": "+".join("s" * 900),
        "a slow regex": "s.matches('[ab]*a[ab]{900}c')",
    }.items():
        yield f"expression: {name}", "too costly", [waits(when=source), start(l=[*range(10_000)], s="ab" * 500_000)]


def schemas() -> Iterator[tuple[str, str, list[Request]]]:
    levels = {f"d{n + 1}": {"allOf": [{"$ref": f"#/$defs/d{n}"}] * 2} for n in range(40)}
    for name, words, schema, value in [
        ("2^40 references", "too costly", {"$ref": "#/$defs/d40"}, 1),
        ("a backtracking pattern", "does not match", {"pattern": "^(a+)+$"}, "a" * 100 + "!"),
        ("a slow pattern", "too costly", {"pattern": "[ab]*a[ab]{900}c"}, "ab" * 500_000),
        ("uniqueItems of 20,000", "non-unique", {"uniqueItems": True}, [{"n": n % 19_999} for n in range(20_000)]),
    ]:
        whole = {"properties": {"a": schema}, "$defs": {"d0": {}, **levels}}
        yield f"schema: {name}", words, [waits(whole), start(a=value)]
    large = {"properties": {f"p{n}": {"type": "strng", "minLength": 1} for n in range(15_000)}}
    yield "schema: 0.6 MB, with faults", "not valid JSON Schema", [waits(large)]
    yield "schema: 500,000 subschemas", "too large", [waits({"allOf": [{}] * 500_000})]
    patterns = [{"pattern": rf"\pL{{20}}{n}"} for n in range(5000)]
    yield "schema: 5,000 large patterns", "too costly", [waits({"allOf": patterns})]
    yield "schema: a remote $ref", "never fetched", [waits({"$ref": f"http://{HOST}/schema.json"})]


def outcome(port: int, path: str, body: bytes | None) -> str:
    """The reply, or the end of the flow that it started."""
    connection = http.client.HTTPConnection(HOST, port, timeout=60)
    headers = {"Content-Type": "multipart/form-data; boundary=b"} if body and body.startswith(b"--b") else {}
    connection.request("POST" if body else "GET", path, body, headers)
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    if path == "/v1/flows" and response.status == 201:
        return outcome(port, f"{path}/{json.loads(text)['flowId']}?wait=30s", None)
    return text


def main() -> None:
    cases = [*limits(), *expressions(), *schemas()]
    port = free_port()
    # Without this, glibc reserves 64 MiB of address space for each thread.
    os.environ["MALLOC_ARENA_MAX"] = "1"
    resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))  # The server inherits it.
    with TemporaryDirectory(prefix="bench-refusals-") as folder:
        config = Path(folder, "phaseline.toml")
        config.write_text(f'port = {port}\ndata_dir = "data"\n[limits]\nmax_file_bytes = {FILE_BYTES}')
        command = [sys.executable, "-m", "phaseline", "serve", "--config", str(config)]
        with Process(Path(folder, "serve"), command, "Phaseline is "):
            for request in [waits({"pattern": "a"}, when="true"), start(), submit("a: b")]:
                outcome(port, *request)  # Loads the libraries.
            for name, words, (*before, last) in cases:
                for request in before:
                    outcome(port, *request)
                began = time.perf_counter()
                told = outcome(port, *last)
                print(f"{name:<36}{time.perf_counter() - began:6.2f} s", flush=True)
                if words not in told:
                    sys.exit(f"expected a refusal with {words!r}, found {told[:300]}")


if __name__ == "__main__":
    main()
