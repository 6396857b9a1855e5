"""Multipart forms: a client's is read within bounds, and the upstream's is built anew."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

from msgspec import Struct

from fairgate.wire.errors import ApiError, invalid, quoted

MAX_PARTS = 32
MAX_FIELD_BYTES = 8192
# All that a form may hold beside its file.
MAX_FRAMING_BYTES = 2 * MAX_PARTS * MAX_FIELD_BYTES

_STEP_BYTES = 64 * 1024
_UNSAFE_IN_A_NAME = re.compile(r"[^A-Za-z0-9._-]")
_MEDIA_TYPE = re.compile(r"(?:audio|video)/[a-z0-9.+-]{1,64}|application/(?:octet-stream|ogg)")

# It would log pieces of a malformed form.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


class Upload(Struct, frozen=True, gc=False):
    """A form's file."""

    name: str
    media_type: str
    data: bytes


@dataclass
class _Part:
    headers: list[tuple[bytearray, bytearray]] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0

    def add(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self.size += len(piece)

    def header(self, wanted: bytes) -> bytes:
        return next((bytes(value) for name, value in self.headers if name.lower() == wanted), b"")


def read_form(
    content_type: str, body: bytes, max_file_bytes: int
) -> tuple[dict[str, list[str]], Upload]:
    """Parses a form into its text fields and the part named `file`."""
    from python_multipart.multipart import parse_options_header  # most gateways never need it

    kind, options = parse_options_header(content_type.encode(errors="replace"))
    if kind.strip() != b"multipart/form-data" or not options.get(b"boundary"):
        raise _malformed("its Content-Type must be multipart/form-data, with a boundary")
    texts: dict[str, list[str]] = {}
    upload = None
    for part in _parts(options[b"boundary"], body):
        _, options = parse_options_header(part.header(b"content-disposition"))
        name = options.get(b"name", b"").decode(errors="replace")
        if not name:
            raise _malformed("a part has no name")
        if name != "file":
            texts.setdefault(name, []).append(_text(name, part))
        elif upload is not None:
            raise invalid("file", "A request can carry only one file.")
        elif part.size > max_file_bytes:
            raise too_large(max_file_bytes)
        else:
            media_type, _ = parse_options_header(part.header(b"content-type"))
            upload = _upload(options.get(b"filename", b""), media_type, b"".join(part.pieces))
    if upload is None or not upload.data:
        raise invalid("file", "'file' is required and must not be empty.")
    return texts, upload


def write_form(texts: Iterable[tuple[str, str]], upload: Upload) -> tuple[str, list[bytes]]:
    """Builds a form. Returns its content type, and its body in pieces to spare a copy."""
    boundary = token_hex(16)  # chosen after the client has spoken, so nothing in it can match
    opening = f"--{boundary}\r\nContent-Disposition: form-data; name="
    head = "".join(f'{opening}"{name}"\r\n\r\n{text}\r\n' for name, text in texts)
    head += f'{opening}"file"; filename="{upload.name}"\r\n'
    head += f"Content-Type: {upload.media_type}\r\n\r\n"
    pieces = [head.encode(), upload.data, f"\r\n--{boundary}--\r\n".encode()]
    return f"multipart/form-data; boundary={boundary}", pieces


def too_large(limit: int) -> ApiError:
    return ApiError(413, "body_too_large", f"The audio exceeds {limit} bytes.", param="file")


def _parts(boundary: bytes, body: bytes) -> list[_Part]:
    from python_multipart import MultipartParser

    parts: list[_Part] = []
    ended: list[bool] = []

    def header(side: int) -> Any:
        return lambda data, start, end: parts[-1].headers[-1][side].extend(data[start:end])

    callbacks: Any = {
        "on_part_begin": lambda: parts.append(_Part()),
        "on_header_begin": lambda: parts[-1].headers.append((bytearray(), bytearray())),
        "on_header_field": header(0),
        "on_header_value": header(1),
        "on_part_data": lambda data, at, end: parts[-1].add(data[at:end]),
        "on_end": lambda: ended.append(True),
    }
    # Near-boundaries, padding and a preamble are parsed a byte at a time, so they are bounded.
    if body.count(b"\r\n--" + boundary) > MAX_PARTS + 1:
        raise _malformed(f"it has more than {MAX_PARTS} parts")
    try:
        parser = MultipartParser(boundary, callbacks)
        for at in range(0, len(body), _STEP_BYTES):
            if ended or at - sum(part.size for part in parts) > _STEP_BYTES:
                break
            parser.write(body[at : at + _STEP_BYTES])
    except ValueError:
        raise _malformed("its parts are malformed") from None
    if not ended:
        raise _malformed("its last boundary is missing")
    if len(parts) > MAX_PARTS:
        raise _malformed(f"it has more than {MAX_PARTS} parts")
    return parts


def _text(name: str, part: _Part) -> str:
    if part.size > MAX_FIELD_BYTES:
        raise _malformed(f"the field {quoted(name)} exceeds {MAX_FIELD_BYTES} bytes")
    try:
        return b"".join(part.pieces).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise _malformed(f"the field {quoted(name)} is not UTF-8") from None


def _upload(filename: bytes, media_type: bytes, data: bytes) -> Upload:
    kind = media_type.decode("latin-1").strip() or "application/octet-stream"
    if not _MEDIA_TYPE.fullmatch(kind):
        message = f"The file's type {quoted(kind)} is neither audio nor application/octet-stream."
        raise invalid("file", message)
    base = re.split(r"[/\\]", filename.decode(errors="replace"))[-1]
    return Upload(_UNSAFE_IN_A_NAME.sub("_", base[-100:]).lstrip(".") or "audio", kind, data)


def _malformed(reason: str) -> ApiError:
    return ApiError(400, "invalid_form", f"The request is not an acceptable form: {reason}.")
