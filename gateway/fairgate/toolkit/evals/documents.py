"""JSON files as people save them, read strictly.

JSON Schema, with no reference followed out of the schema itself.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from fairgate.infra.config.text import Unreadable, decode_text, read_bounded


class BadFile(Exception):
    def __init__(self, path: Path, *problems: str) -> None:
        self.lines = [f"{path}: {problem}" for problem in problems]
        super().__init__("\n".join(self.lines))


class Members(dict[str, Any]):
    """An object that remembers its repeated keys, of which only the last value is left."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]


def parse_json(text: str) -> Any:
    """Raises ValueError, also for NaN and Infinity, which Python would let through."""
    try:
        return json.loads(
            text, object_pairs_hook=Members, parse_constant=_finite, parse_float=_finite
        )
    except json.JSONDecodeError as error:
        what = error.msg.removesuffix(" at").removesuffix(" starting")
        where = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"{what[0].lower()}{what[1:]} at {where}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_json(path: Path, max_bytes: int) -> Any:
    try:
        text = decode_text(read_bounded(path, max_bytes))
    except Unreadable as error:
        raise BadFile(path, str(error)) from None
    except UnicodeDecodeError:
        raise BadFile(path, "not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise BadFile(path, "binary, not text; save it as UTF-8")
    if not text.strip():
        raise BadFile(path, "the file is empty")
    try:
        return parse_json(text)
    except ValueError as error:
        raise BadFile(path, f"not JSON: {error}") from None


def deeper_than(value: object, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        above, level = level, []
        for each in above:
            if isinstance(each, dict | list):
                level += each.values() if isinstance(each, dict) else each
    return bool(level)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


Schema = dict[str, Any]

# Left to its default registry, jsonschema downloads whatever a $ref names.
_NOTHING: Registry[Any] = Registry()


def schema_problems(schema: Schema) -> list[str]:
    try:
        return _problems(schema)
    except (ValueError, OverflowError, RecursionError) as error:  # from a URL or a pattern
        return [f"not a usable schema: {error}"]


def violation(schema: Schema, value: object) -> str | None:
    """The most telling one. Raises Unresolvable."""
    error = best_match(_kind(schema)(schema, registry=_NOTHING).iter_errors(value))  # type: ignore[arg-type]
    return None if error is None else f"{error.json_path}: {error.message}"


def _problems(schema: Schema) -> list[str]:
    dialect = schema.get("$schema")
    if dialect is not None and not _is_known(dialect):
        return ["$schema: not a known draft of JSON Schema; leave it out for 2020-12"]
    kind = _kind(schema)
    meta = kind(kind.META_SCHEMA, registry=_NOTHING, format_checker=kind.FORMAT_CHECKER)
    errors = (best_match([error]) or error for error in meta.iter_errors(schema))
    if problems := dict.fromkeys(f"{error.json_path}: {error.message}" for error in errors):
        return list(problems)
    root = Resource.from_contents(schema, DRAFT202012)
    return [
        f"$ref {ref!r} is not in this schema, and nothing is fetched; put it under $defs"
        for ref in _dangling(root, _NOTHING.resolver_with_root(root))
    ]


def _kind(schema: Schema) -> type[Validator]:
    return validator_for(schema, default=Draft202012Validator)


def _is_known(dialect: object) -> bool:
    unknown: Any = None
    try:
        return isinstance(dialect, str) and bool(validator_for({"$schema": dialect}, unknown))
    except ValueError:
        return False


def _dangling(resource: Resource[Any], resolver: Any) -> Iterator[str]:
    if not isinstance(resource.contents, dict):
        return
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(ref := resource.contents.get(keyword), str):
            try:
                resolver.lookup(ref)
            except (Unresolvable, ValueError, TypeError):
                yield ref
    for inner in resource.subresources():
        yield from _dangling(inner, resolver.in_subresource(inner))
