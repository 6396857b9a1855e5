"""Bounded reading of small files, and their text as the common editors save it."""

import codecs
import os
from pathlib import Path

# UTF-32 comes first: its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Unreadable(Exception):
    """The message gives the reason, without the path."""


def read_bounded(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise Unreadable(reason(error)) from None
    except ValueError:
        raise Unreadable("not a valid path") from None
    if len(data) > max_bytes:
        raise Unreadable(f"larger than {max_bytes // 1024} KiB")
    return data


def read_regular(path: Path, max_bytes: int) -> bytes:
    """Refuses a pipe or a device, which could block for ever and cannot be read twice."""
    # os.path answers False where pathlib would raise, and opening the file then names the cause.
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise Unreadable("not a regular file")
    return read_bounded(path, max_bytes)


def reason(error: OSError) -> str:
    text = error.strerror or type(error).__name__
    return text[0].lower() + text[1:]


def encoding_of(data: bytes) -> str:
    """The codec that the byte order mark names, else UTF-8."""
    return next((codec for mark, codec in _MARKS if data.startswith(mark)), "utf-8")


def decode_text(data: bytes) -> str:
    """The text without its byte order mark. Raises UnicodeDecodeError."""
    return data.decode(encoding_of(data)).lstrip("\ufeff")
