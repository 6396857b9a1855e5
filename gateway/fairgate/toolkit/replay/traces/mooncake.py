"""Mooncake's form: one JSON object a line, with ids for the blocks of its prompt."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from fairgate.toolkit.replay.traces.fields import Row, field_of, parse_time, parse_tokens
from fairgate.toolkit.replay.traces.lines import Line, Malformed
from fairgate.toolkit.replay.workload import BLOCK_TOKENS

T = TypeVar("T")

KEYS = {"time": "timestamp", "prompt": "input_length", "output": "output_length"}
_Milliseconds = Annotated[float, Meta(ge=0, lt=1e13)]


def rows(lines: Iterator[Line]) -> Iterator[Row]:
    """One request for each line, in the order of the file. Raises Malformed."""
    for line in lines:
        try:
            yield _row(_members(line.text.strip()))
        except ValueError as error:
            raise Malformed(line.number, str(error)) from None


def _members(text: str) -> dict[str | None, object]:
    if text.startswith("["):
        raise ValueError("expected one JSON object on each line; `jq -c '.[]'` unpacks an array")
    try:
        record = msgspec.json.decode(text.removesuffix(","), type=dict[str, object])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"expected one whole JSON object on each line ({error})") from None
    members = {field_of(key): value for key, value in record.items()}
    # Logs often have a "time" of their own.
    return members | {field: record[key] for field, key in KEYS.items() if key in record}


def _row(members: dict[str | None, object]) -> Row:
    time = _read(members, "time", _time)
    prompt = _read(members, "prompt", partial(_count, least=1))
    output = _read(members, "output", partial(_count, least=0))
    return Row(time, prompt, output, _blocks(members.get("blocks"), prompt))


def _read(members: dict[str | None, object], field: str, read: Callable[[object], T]) -> T:
    if members.get(field) is None:
        raise ValueError(f'"{KEYS[field]}" has no value')
    try:
        return read(members[field])
    except ValueError as error:
        raise ValueError(f'in "{KEYS[field]}", {error}') from None


def _time(value: object) -> int:
    if isinstance(value, str) and ":" in value:
        return parse_time(value.strip())
    try:
        milliseconds: float = msgspec.convert(value, _Milliseconds, strict=False)
    except msgspec.ValidationError:
        raise ValueError("expected milliseconds, from the start or from 1970") from None
    return round(milliseconds * 1000)


def _count(value: object, least: int) -> int:
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"{value} is not a whole number of tokens")
    return parse_tokens(str(value).strip(), least=least)


def _blocks(value: object, prompt: int) -> tuple[int, ...]:
    try:
        ids = () if value is None else msgspec.convert(value, tuple[int, ...], strict=False)
    except msgspec.ValidationError:
        raise ValueError('"hash_ids" is not a list of integers') from None
    if (len(ids) - 1) * BLOCK_TOKENS > prompt:
        raise ValueError(
            f'"hash_ids" has {len(ids)} ids for {prompt} tokens, '
            f"but each must stand for a block of {BLOCK_TOKENS}"
        )
    return ids
