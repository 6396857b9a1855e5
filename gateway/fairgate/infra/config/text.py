"""Reads small files within a size bound, and turns their bytes into text."""

import json
import os
from pathlib import Path


class Unreadable(Exception):
    """A file cannot be read. The message gives the reason, without the path."""


def read_bounded(path: Path, max_bytes: int) -> bytes:
    """Reads a whole file or pipe. Raises Unreadable, also if it is over `max_bytes`."""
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
    """As `read_bounded`, but refuses a pipe or device, which can block and cannot be reread."""
    # os.path answers False where pathlib would raise, and opening the file then names the cause.
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise Unreadable("not a regular file")
    return read_bounded(path, max_bytes)


def reason(error: OSError) -> str:
    """The system's words for an error, fit for the end of a sentence."""
    text = error.strerror or type(error).__name__
    return text[0].lower() + text[1:]


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, 16 or 32, with or without a byte order mark. Raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))
