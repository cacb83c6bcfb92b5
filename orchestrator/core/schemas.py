"""The JSON Schemas that users write: checking values against them, and checking the schemas themselves.

A `$ref` is resolved inside its own schema or among the standard meta-schemas. Nothing is ever fetched.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from phaseline.bridge.values import Json
from phaseline.orchestrator.core.errors import Fault, did_you_mean, format_path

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
    except OverflowError:
        return [Fault(path, "a number is too large to be checked against the schema")]
    return list(dict.fromkeys(faults))


def schema_flaws(schema: Json) -> list[Flaw]:
    """Everything that keeps `schema` from being a usable JSON Schema."""
    from jsonschema import FormatChecker
    from jsonschema.exceptions import best_match
    from referencing import Registry

    dialect = _dialect(schema)
    checker = dialect(dialect.META_SCHEMA, registry=Registry(), format_checker=FormatChecker(["regex"]))
    errors = [best_match([error]) for error in checker.iter_errors(schema)]
    flaws = [(tuple(error.absolute_path), f"not valid JSON Schema: {_message(error)}") for error in errors]
    if not flaws:
        flaws = [((), message) for message in _reference_flaws(schema, dialect)]
    if not flaws and Fault("", _ENDLESS) in schema_faults(schema, {}, ""):
        flaws = [((), _ENDLESS)]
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
    seen = set()
    while pending:
        resource, resolver = pending.pop()
        if not isinstance(resource.contents, dict) or id(resource.contents) in seen:
            continue
        seen.add(id(resource.contents))
        pending += [(part, resolver.in_subresource(part)) for part in resource.subresources()]
        for reference in filter(None, map(resource.contents.get, ("$ref", "$dynamicRef"))):
            try:
                target = resolver.lookup(reference)
            except (Unresolvable, ValueError, TypeError, AttributeError):
                yield _unresolvable(reference)
                continue
            # A pointer may lead outside the keywords that the meta-schema has looked at.
            if id(target.contents) in seen or dialect(dialect.META_SCHEMA).is_valid(target.contents):
                pending.append((specification.create_resource(target.contents), target.resolver))
            else:
                yield f'the $ref "{reference}" leads to something that is not a valid schema'


def _unresolvable(reference: str) -> str:
    return f'the $ref "{reference}" leads to nothing inside the schema, and other documents are never fetched'


def _message(error: "ValidationError") -> str:
    """The library's message, which starts with the value and so can be as large as it is."""
    message = error.message if len(error.message) <= 300 else f"{error.message[:140]} ... {error.message[-140:]}"
    if error.validator == "enum" and isinstance(error.instance, str) and isinstance(error.validator_value, list):
        message += did_you_mean(error.instance[:128], [item for item in error.validator_value if isinstance(item, str)])
    return message
