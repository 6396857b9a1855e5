"""A file's lines, whatever its compression, encoding and line ends, and within bounds.

Names, counts and times as programs and spreadsheets write them. Nothing is guessed.
"""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import NamedTuple, TextIO

from fairgate.infra.config.diagnostics import quote
from fairgate.infra.config.text import encoding_of, reason

MAX_LINE_CHARS = 2**17
MAX_FILE_CHARS = 2**28

_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer",
}
# A byte order mark can be anywhere after `cat`, and DOS ends a file with Ctrl-Z.
_INVISIBLE = "\ufeff\x1a"


class Malformed(Exception):
    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class Line(NamedTuple):
    number: int
    text: str


@contextmanager
def open_lines(path: Path) -> Iterator[Iterator[Line]]:
    """Leaves out blank lines and comments. The file is read once, so it may be a pipe."""
    try:
        with ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(_GZIP):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            # Only ASCII matters, and a replaced byte in a cell that does is reported there.
            text = io.TextIOWrapper(file, _encoding(file.peek(32)), errors="replace")
            yield _lines(stack.enter_context(text))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise Malformed(None, "the gzip data is damaged or cut short") from None
    except OSError as error:
        raise Malformed(None, f"cannot read the trace: {reason(error)}") from None


def _encoding(start: bytes) -> str:
    for mark, kind in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise Malformed(None, f"this is {kind}; a trace is CSV or JSONL text, plain or gzip")
    if (codec := encoding_of(start)) == "utf-8" and b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return codec


def _lines(file: TextIO) -> Iterator[Line]:
    size = 0
    for number in count(1):
        if not (line := file.readline(MAX_LINE_CHARS)):
            return
        size += len(line)
        if len(line) == MAX_LINE_CHARS:
            cause = f"the line reaches {MAX_LINE_CHARS:,} characters; write one request a line"
            raise Malformed(number, cause)
        if size > MAX_FILE_CHARS:
            cause = f"the text passes {MAX_FILE_CHARS >> 20} MiB here; cut the file with `head`"
            raise Malformed(number, cause)
        text = line.strip(_INVISIBLE + "\n")
        if text.strip() and not text.lstrip().startswith(("#", "//", "```")):
            yield Line(number, text)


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
    time: int  # microseconds, from any origin
    prompt: int
    output: int
    blocks: tuple[int, ...] = ()


@lru_cache(maxsize=256)
def field_of(name: str) -> str | None:
    """The field of `Row` that a column or a key stands for."""
    return _FIELD_BY_NAME.get(re.sub(r"[^a-z]", "", name.lower()))


def token_count(text: str, *, least: int, decimal_marks: str = ".") -> int:
    """`decimal_marks` are those that the file might use. Raises ValueError."""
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


def moment(text: str) -> int:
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
