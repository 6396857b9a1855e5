"""Checks JSON Schemas, and values against them. No reference is followed out of a schema."""

from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

Schema = dict[str, Any]

# Left to its default registry, jsonschema downloads whatever a $ref names.
_EMPTY_REGISTRY: Registry[Any] = Registry()


def schema_problems(schema: Schema) -> list[str]:
    """Why a schema cannot be used. Empty if it can."""
    try:
        return _problems(schema)
    except (ValueError, OverflowError, RecursionError) as error:  # from a URL or a pattern
        return [f"not a usable schema: {error}"]


def violation(schema: Schema, value: object) -> str | None:
    """The most relevant way in which `value` breaks the schema, if any. Raises Unresolvable."""
    validator = _validator_class(schema)(schema, registry=_EMPTY_REGISTRY)
    error = best_match(validator.iter_errors(value))  # type: ignore[arg-type]
    return None if error is None else f"{error.json_path}: {error.message}"


def _problems(schema: Schema) -> list[str]:
    dialect = schema.get("$schema")
    if dialect is not None and not _is_known_dialect(dialect):
        return ["$schema: not a known draft of JSON Schema; leave it out for 2020-12"]
    kind = _validator_class(schema)
    meta = kind(kind.META_SCHEMA, registry=_EMPTY_REGISTRY, format_checker=kind.FORMAT_CHECKER)
    errors = (best_match([error]) or error for error in meta.iter_errors(schema))
    if problems := dict.fromkeys(f"{error.json_path}: {error.message}" for error in errors):
        return list(problems)
    root = Resource.from_contents(schema, DRAFT202012)
    return [
        f"$ref {ref!r} is not in this schema, and nothing is fetched; put it under $defs"
        for ref in _unresolved_refs(root, _EMPTY_REGISTRY.resolver_with_root(root))
    ]


def _validator_class(schema: Schema) -> type[Validator]:
    return validator_for(schema, default=Draft202012Validator)


def _is_known_dialect(dialect: object) -> bool:
    unknown: Any = None
    try:
        return isinstance(dialect, str) and bool(validator_for({"$schema": dialect}, unknown))
    except ValueError:
        return False


def _unresolved_refs(resource: Resource[Any], resolver: Any) -> Iterator[str]:
    if not isinstance(resource.contents, dict):
        return
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(ref := resource.contents.get(keyword), str):
            try:
                resolver.lookup(ref)
            except (Unresolvable, ValueError, TypeError):
                yield ref
    for inner in resource.subresources():
        yield from _unresolved_refs(inner, resolver.in_subresource(inner))
