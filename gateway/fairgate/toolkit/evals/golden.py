"""The golden set. Loading reports every problem, each with its case and field."""

import difflib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from fairgate.toolkit.evals.documents import BadFile, Members, deeper_than, read_json
from fairgate.toolkit.evals.schemas import Schema, schema_problems

MAX_FILE_BYTES = 32 * 1024 * 1024
MAX_CASES = 10_000
MAX_DEPTH = 64

_SET_BY_THE_RUN = ("model", "messages", "stream", "stream_options", "n")

Text = Annotated[str, msgspec.Meta(min_length=1)]


class ExpectedCall(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: Text
    arguments: dict[str, Any] = {}
    arguments_schema: Schema | None = None


class Case(msgspec.Struct, omit_defaults=True):
    """One prompt of a golden set, and what its answer must be like."""

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    description: str = ""
    request: dict[str, Any] = {}
    expect_contains: list[Text] = []
    expect_not_contains: list[Text] = []
    expect_regex: list[Text] = []
    expect_json_schema: Schema | None = None
    expect_tool_calls: list[ExpectedCall] | None = None  # an empty list expects none

    @property
    def expects_nothing(self) -> bool:
        return not any(field.startswith("expect_") for field in msgspec.to_builtins(self))

    @property
    def fingerprint(self) -> str:
        """A hash of what is asked and expected. Kept runs hold it, so it must never change."""
        meaning = msgspec.to_builtins(msgspec.structs.replace(self, name="", description=""))
        return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:16]


_FIELDS = {field.name: field for field in msgspec.structs.fields(Case)}


def load_cases(path: Path) -> list[Case]:
    """Reads a golden set. Raises BadFile with every problem."""
    entries = read_json(path, MAX_FILE_BYTES)
    if not isinstance(entries, list) or not 1 <= len(entries) <= MAX_CASES:
        raise BadFile(path, f'expected a list of 1 to {MAX_CASES:,} cases, like [{{"name": …}}]')
    cases, problems = [], []
    numbers: dict[str, int] = {}
    for number, entry in enumerate(entries, 1):
        fields: dict[str, Any] = {}
        found = list(_read_case(entry, fields))
        name = fields.get("name")
        if name and (first := numbers.setdefault(name, number)) != number:
            found.append(f"name: case {first} has it too")
        label = f"case {number} ({name})" if name else f"case {number}"
        problems += [f"{label}: {problem}" for problem in found]
        if not found:
            cases.append(Case(**fields))
    if problems:
        raise BadFile(path, *problems)
    return cases


def _read_case(entry: object, fields: dict[str, Any]) -> Iterator[str]:
    """Yields the problems, and puts each field that has its type into `fields`."""
    if not isinstance(entry, Members):
        yield "expected an object"
        return
    yield from (f"{key}: given twice" for key in entry.repeated)
    for key, field in _FIELDS.items():
        if field.required and entry.get(key) is None:
            yield f"{key}: missing"
    for key, value in entry.items():
        if key not in _FIELDS:
            # Ignored, a misspelt expectation would let every answer pass.
            close = difflib.get_close_matches(key, _FIELDS, 1)
            advice = f"did you mean {close[0]}?" if close else f"use {', '.join(_FIELDS)}"
            yield f"{key}: unknown field; {advice}"
        elif deeper_than(value, MAX_DEPTH):
            yield f"{key}: nested more than {MAX_DEPTH} levels deep"
        elif value is not None:  # Go writes an empty list as null
            try:
                msgspec.json.encode(value)
                fields[key] = msgspec.convert(value, _FIELDS[key].type)
            except UnicodeEncodeError:
                yield f"{key}: has half of a surrogate pair, which is no character"
            except msgspec.ValidationError as error:
                what, _, where = str(error).replace("`", "").partition(" - at $")
                yield f"{key}{where}: {what[0].lower()}{what[1:]}"
    yield from _request_problems(fields)
    yield from _expectation_problems(fields)


def _request_problems(fields: dict[str, Any]) -> Iterator[str]:
    for index, message in enumerate(fields.get("messages", ())):
        if not isinstance(message.get("role"), str):
            yield f'messages[{index}].role: expected a string, like "user"'
        if not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
            yield f"messages[{index}].content: expected a string or a list of parts"
    for key in _SET_BY_THE_RUN:
        if key in fields.get("request", ()):
            yield f"request.{key}: the run sets this itself"


def _expectation_problems(fields: dict[str, Any]) -> Iterator[str]:
    for index, pattern in enumerate(fields.get("expect_regex", ())):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            yield f"expect_regex[{index}]: {error}"
    schemas = {"expect_json_schema": fields.get("expect_json_schema")}
    for index, call in enumerate(calls := fields.get("expect_tool_calls", ())):
        schemas[f"expect_tool_calls[{index}].arguments_schema"] = call.arguments_schema
    for where, schema in schemas.items():
        if schema is not None:
            yield from (f"{where}: {problem}" for problem in schema_problems(schema))
    if calls and not fields.get("request", {}).get("tools"):
        yield "expect_tool_calls: the case offers no tools; put them in request.tools"
