"""Parses a trace's column names, counts and times as programs and spreadsheets write them.

A value with two readings is an error: nothing is guessed.
"""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from fairgate.infra.config.diagnostics import quote

MICROSECONDS = 1_000_000
MAX_TOKENS = 10_000_000

_FIELDS = {
    "time": ("timestamp", "time"),
    "prompt": ("contexttokens", "inputlength", "inputtokens", "prompttokens"),
    "output": ("generatedtokens", "outputlength", "outputtokens", "completiontokens"),
    "blocks": ("hashids",),
}
_FIELD_BY_NAME = {name: field for field, names in _FIELDS.items() for name in names}

_WHOLE = re.compile(r"\+?(\d{1,18})(?:[.,](?:0|00|0{4,}))?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\1\d{3}){0,4}(?:(?!\1)[.,]0+)?")
_SCIENTIFIC = re.compile(r"\d(?:\.\d+)?[eE]\+?\d{1,2}")
_UNIX = re.compile(r"(\d{10}|\d{13})(?:\.\d+)?")
_WRITTEN = re.compile(
    r"(?P<first>\d{1,4})(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)(?P<third>\d{1,4})[T,\s]+"
    r"(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*(?P<half>[AP]M)?"
    r"\s*(?:Z|UTC|GMT)?(?P<offset>[+-]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_EPOCH = datetime.fromtimestamp(0, UTC)
_TIME_ADVICE = "write it like 2023-11-16 18:17:03.979"


class Row(NamedTuple):
    """One request as the trace has it."""

    time: int  # microseconds, from any origin
    prompt: int
    output: int
    blocks: tuple[int, ...] = ()


@lru_cache(maxsize=256)
def field_of(name: str) -> str | None:
    """The field of `Row` that a column or a key stands for."""
    return _FIELD_BY_NAME.get(re.sub(r"[^a-z]", "", name.lower()))


def parse_tokens(text: str, *, least: int, decimal_marks: str = ".") -> int:
    """A count of tokens, with any digit grouping. Raises ValueError.

    `decimal_marks` are those that the file might use.
    """
    if whole := _WHOLE.fullmatch(text):
        number = int(whole[1])
    elif grouped := _GROUPED.fullmatch(text):
        mark = grouped[1]
        # Tokens come whole, so 1.234 is no fraction. But 1.000 could be either.
        if mark in decimal_marks and text.partition(mark)[2] == "000":
            raise ValueError(f"{quote(text)} is ambiguous; write counts without separators")
        number = int(re.split(r"[.,]", text.replace(mark, ""))[0])
    elif _SCIENTIFIC.fullmatch(text) and float(text).is_integer():
        number = int(float(text))
    else:
        raise ValueError(f"{quote(text)} is not a number of tokens")
    if not least <= number <= MAX_TOKENS:
        raise ValueError(f"{quote(text)} is not between {least} and {MAX_TOKENS:,} tokens")
    return number


def parse_time(text: str) -> int:
    """Microseconds since 1970. A time that names no zone is in UTC. Raises ValueError."""
    if unix := _UNIX.fullmatch(text):
        return round(float(text) * (MICROSECONDS if len(unix[1]) == 10 else 1000))
    if (written := _WRITTEN.fullmatch(text)) is None:
        raise ValueError(f"{quote(text)} is not a date with a time; {_TIME_ADVICE}")
    hour = int(written["hour"])
    if half := written["half"]:
        hour = hour % 12 + 12 * (half.upper() == "PM")
    iso = f"{_date(written)}T{hour:02}{written['rest']}{written['offset'] or 'Z'}"
    try:
        return (datetime.fromisoformat(iso) - _EPOCH) // timedelta(microseconds=1)
    except ValueError:
        raise ValueError(f"{quote(text)} is not a time that exists") from None


def _date(written: re.Match[str]) -> str:
    first, second, third = (int(written[part]) for part in ("first", "second", "third"))
    if len(written["first"]) == 4:
        year, month, day = first, second, third
    elif len(written["third"]) != 4:
        raise ValueError(f"{quote(written[0])} has no four-digit year; {_TIME_ADVICE}")
    elif written["mark"] == "." or first > 12 or first == second:
        day, month, year = first, second, third
    elif second > 12:
        month, day, year = first, second, third
    else:
        raise ValueError(f"{quote(written[0])} could be day or month first; {_TIME_ADVICE}")
    return f"{year:04}-{month:02}-{day:02}"
