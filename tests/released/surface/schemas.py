"""The facts of a JSON Schema."""

import json

from released.surface.facts import Fact


class Schemas:
    """Describes schemas that callers send, or that they get. Each named schema is described once, under `home`."""

    def __init__(self, home, named, *, is_sent):
        self._home = home
        self._named = named
        self._is_sent = is_sent
        self._described = set()

    def facts(self, path, schema):
        if not isinstance(schema, dict):
            return
        if "$ref" in schema:
            yield from self._reference(path, schema["$ref"].rpartition("/")[2])
        if "type" in schema:
            yield Fact((*path, f"type {schema['type']}"))
        for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
            yield Fact((*path, f"value {json.dumps(value)}"))
        if self._is_sent and schema.get("default") is not None:
            yield Fact((*path, f"default {json.dumps(schema['default'])}"))
        for each in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ()), schema.get("then")):
            yield from self.facts(path, each)
        yield from self.facts((*path, "each item"), schema.get("items"))
        yield from self.facts((*path, "each value"), schema.get("additionalProperties"))
        yield from self._properties(path, schema)

    def _properties(self, path, schema):
        for name, each in schema.get("properties", {}).items():
            here, is_required = (*path, f".{name}"), name in schema.get("required", ())
            yield Fact(here, is_required and self._is_sent)
            if is_required and not self._is_sent:
                yield Fact((*here, "always there"))
            yield from self.facts(here, each)

    def _reference(self, path, name):
        yield Fact((*path, f"is {name}"))
        if name in self._named and name not in self._described:
            self._described.add(name)
            yield from self.facts((*self._home, name), self._named[name])


def document_facts(home, name, schema, *, is_sent=True):
    """Of a schema that holds its own `$defs`."""
    return Schemas(home, schema.get("$defs", {}), is_sent=is_sent).facts((*home, name), schema)
