"""A file's lines, whatever its compression, encoding and line ends, and within bounds."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple, TextIO

from fairgate.config.text import encoding_of, reason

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
