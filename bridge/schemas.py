"""The JSON Schemas that users write: checking values against them, and checking the schemas themselves.

A `$ref` is resolved inside its own schema or among the standard meta-schemas. Nothing is ever fetched.
"""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any, TypeAlias

from phaseline.bridge.faults import Fault, did_you_mean, format_path
from phaseline.bridge.values import Json

if TYPE_CHECKING:
    from jsonschema import ValidationError

Flaw: TypeAlias = tuple[tuple[str | int, ...], str]
"""A place inside a schema, and what is wrong there."""

_ENDLESS = "the schema refers to itself without end"


def schema_faults(schema: Json, value: Json, path: str) -> list[Fault]:
    """Every way in which `value` fails `schema`, with paths that start at `path`. No schema accepts anything."""
    if schema is None:
        return []
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # Without a registry of ours, jsonschema would download a remote `$ref`.
    validator = _dialect(schema)(schema, registry=Registry())
    prefix = [path] if path else []
    try:
        faults = [
            Fault(format_path([*prefix, *error.absolute_path]), _message(error))
            for error in validator.iter_errors(value)
        ]
    except Unresolvable as error:
        return [Fault(path, _unresolvable(error.ref))]
    except RecursionError:
        return [Fault(path, _ENDLESS)]
    except Exception as error:
        # Meta-schemas let some unusable schemas through, and the library then raises whatever comes.
        return [Fault(path, f"the schema cannot be applied to this value: {str(error)[:200]}")]
    return list(dict.fromkeys(faults))


def schema_flaws(schema: Json) -> list[Flaw]:
    """Everything that keeps `schema` from being a usable JSON Schema."""
    from jsonschema import Draft3Validator, FormatChecker
    from referencing import Registry

    dialect = _dialect(schema)
    if dialect is Draft3Validator:
        return [(("$schema",), "draft 3 of JSON Schema is not supported; use draft 4 or later")]
    checker = dialect(dialect.META_SCHEMA, registry=Registry(), format_checker=FormatChecker(["regex"]))
    # Where the meta-schema offers alternatives, the first is the usual form and says the most.
    errors = [error.context[0] if error.context else error for error in checker.iter_errors(schema)]
    flaws = [(tuple(error.absolute_path), f"not valid JSON Schema: {_message(error)}") for error in errors]
    if not flaws:
        try:
            flaws = [((), message) for message in _reference_flaws(schema, dialect)]
        except (ValueError, TypeError, AttributeError) as error:
            flaws = [((), f"an $id or an inner $schema cannot be followed: {error}")]
    return list(dict.fromkeys(flaws))


def _dialect(schema: Json) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for

    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        try:
            return validator_for(schema, default=Draft202012Validator)
        except ValueError:
            pass  # Not a URL, so like any other unknown dialect.
    return Draft202012Validator


def _reference_flaws(schema: Json, dialect: Any) -> Iterator[str]:
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    specification = specification_with(dialect.ID_OF(dialect.META_SCHEMA))
    root = specification.create_resource(schema)
    pending = [(root, REGISTRY.resolver_with_root(root))]
    # For each subschema, those that it applies to the very same value. A cycle among them never ends.
    applies: dict[int, list[int]] = {}
    while pending:
        resource, resolver = pending.pop()
        if not isinstance(resource.contents, dict) or id(resource.contents) in applies:
            continue
        applies[id(resource.contents)] = applied = [id(part) for part in _applied_in_place(resource.contents)]
        pending += [(part, resolver.in_subresource(part)) for part in resource.subresources()]
        for reference in (resource.contents[key] for key in ("$ref", "$dynamicRef") if key in resource.contents):
            try:
                target = resolver.lookup(reference)
            except (Unresolvable, ValueError, TypeError, AttributeError):
                yield _unresolvable(reference)
                continue
            # A pointer may lead outside the keywords that the meta-schema has looked at.
            if id(target.contents) in applies or dialect(dialect.META_SCHEMA).is_valid(target.contents):
                pending.append((specification.create_resource(target.contents), target.resolver))
                applied.append(id(target.contents))
            else:
                yield f'the $ref "{reference}" leads to something that is not a valid schema'
    try:
        TopologicalSorter(applies).prepare()
    except CycleError:
        yield _ENDLESS


def _applied_in_place(schema: dict[str, Json]) -> Iterator[Json]:
    for keyword in ("allOf", "anyOf", "oneOf", "not", "if", "then", "else"):
        parts = schema.get(keyword, [])
        yield from parts if isinstance(parts, list) else [parts]


def _unresolvable(reference: str) -> str:
    return f'the $ref "{reference}" leads to nothing inside the schema, and other documents are never fetched'


def _message(error: "ValidationError") -> str:
    """The library's message, which starts with the value and so can be as large as it is."""
    message = error.message if len(error.message) <= 300 else f"{error.message[:140]} ... {error.message[-140:]}"
    if error.validator == "enum" and isinstance(error.instance, str) and isinstance(error.validator_value, list):
        message += did_you_mean(error.instance[:128], [item for item in error.validator_value if isinstance(item, str)])
    return message
