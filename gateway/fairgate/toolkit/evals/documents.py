"""Reads JSON files strictly: repeated keys are noticed, and NaN and Infinity refused."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from fairgate.infra.config.text import Unreadable, decode_text, read_bounded


class BadFile(Exception):
    """A golden set or kept run cannot be used. `lines` has one message for each problem."""

    def __init__(self, path: Path, *problems: str) -> None:
        self.lines = [f"{path}: {problem}" for problem in problems]
        super().__init__("\n".join(self.lines))


class Members(dict[str, Any]):
    """An object that remembers its repeated keys, of which only the last value is left."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]


def parse_json(text: str) -> Any:
    """Parses JSON. Raises ValueError, also for NaN and Infinity, which Python lets through."""
    try:
        return json.loads(
            text, object_pairs_hook=Members, parse_constant=_finite, parse_float=_finite
        )
    except json.JSONDecodeError as error:
        raise ValueError(_explain(error)) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_json(path: Path, max_bytes: int) -> Any:
    """Reads a file of at most `max_bytes`. Raises BadFile."""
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
    """Whether lists and objects nest more than `limit` levels. It does not recurse."""
    level = [value]
    for _ in range(limit):
        above, level = level, []
        for each in above:
            if isinstance(each, dict | list):
                level += each.values() if isinstance(each, dict) else each
    return bool(level)


def _explain(error: json.JSONDecodeError) -> str:
    """Names the slips that people make, for which Python only says what it expected."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not before and rest.startswith("```"):
        return "it has a code fence"
    what = error.msg.removesuffix(" at").removesuffix(" starting")
    if rest.startswith(("//", "/*")):
        what = "a comment, which JSON does not allow,"
    elif before.endswith(",") and rest.startswith(("]", "}")):
        what = "a trailing comma before the bracket"
    return f"{what[0].lower()}{what[1:]} at line {error.lineno}, column {error.colno}"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
