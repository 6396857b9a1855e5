"""The objects of an anchor export, and their names. No I/O.

A segment's bytes follow from its entries alone, so a retry or a second replica writes the same.
"""

import re
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from fairgate.audit.chain import Entry

CHECKPOINTS = "audit/checkpoints/"
SEGMENTS = "audit/entries/"
MAX_ENTRIES = 10_000
MAX_BYTES = 4 * 1024 * 1024  # before compression
MAX_PACKED_BYTES = MAX_BYTES + 64 * 1024

CHECKPOINT_NAME = re.compile(rf"{CHECKPOINTS}([0-9]{{20}})\.json")
SEGMENT_NAME = re.compile(rf"{SEGMENTS}([0-9]{{20}})-([0-9]{{20}})\.jsonl\.gz")

_GZIP = 31  # zlib's own gzip header holds no time
_encode = msgspec.json.Encoder().encode
_decode_lines = msgspec.json.Decoder(Entry).decode_lines


def checkpoint_name(seq: int) -> str:
    return f"{CHECKPOINTS}{seq:020}.json"


def segment_name(first: int, last: int) -> str:
    return f"{SEGMENTS}{first:020}-{last:020}.jsonl.gz"


class Segment(NamedTuple):
    name: str
    body: bytes
    last: int


class Packer:
    """Cuts the entries of one checkpoint into segments."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._first = self._last = self._count = 0

    def add(self, entries: Iterable[Entry]) -> Iterator[Segment]:
        for entry in entries:
            line = _encode(entry) + b"\n"
            if self._count == MAX_ENTRIES or len(self._text) + len(line) > MAX_BYTES:
                yield from self.finish()
            if not self._count:
                self._first = entry.seq
            self._text += line
            self._last, self._count = entry.seq, self._count + 1

    def finish(self) -> Iterator[Segment]:
        if self._count:
            text, self._text, self._count = self._text, bytearray(), 0
            name = segment_name(self._first, self._last)
            yield Segment(name, zlib.compress(text, 6, _GZIP), self._last)


def unpack(packed: bytes) -> list[Entry]:
    """Raises ValueError."""
    stream = zlib.decompressobj(_GZIP)
    try:
        text = stream.decompress(packed, MAX_BYTES + 1)
    except zlib.error:
        raise ValueError("it is not valid gzip") from None
    if len(text) > MAX_BYTES:
        raise ValueError(f"it unpacks to more than {MAX_BYTES} bytes")
    if not stream.eof or stream.unused_data:
        raise ValueError("it is not exactly one gzip stream")
    return _decode_lines(text)
