"""The audit log's formats: entries, signed checkpoints and the objects of an export. No I/O.

docs/audit.md specifies them for other verifiers, so they must never change. A segment's bytes
follow from its entries alone, so a retry or a second replica writes the same.
"""

import re
import zlib
from collections.abc import Iterable, Iterator
from hashlib import sha256
from struct import Struct as Packing
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct, structs

from fairgate.infra.config.signing_keys import SigningKey, is_signed

# What the first entry follows.
ORIGIN = "0" * 64

_length = Packing(">Q").pack


class Entry(Struct, gc=False, forbid_unknown_fields=True, tag_field="v", tag=1):
    """One link of the chain. The fields are hashed, and stored, in this order."""

    seq: int
    time_ms: int
    kind: str
    action: str
    change: str
    actor: str
    target: str
    org: str
    team: str
    request_id: str
    address_id: str
    status: int
    detail: str  # JSON, kept as text so that no reader has to reproduce its spelling
    hash: str = ""


def entry_hash(previous: str, entry: Entry) -> str:
    parts = [b"\0", bytes.fromhex(previous)]
    for field in structs.astuple(entry)[:-1]:
        raw = str(field).encode()
        parts += _length(len(raw)), raw
    return sha256(b"".join(parts)).hexdigest()


FORMAT = "fairgate-audit-checkpoint/v1"
MAX_CHECKPOINT_BYTES = 4096

_Count = Annotated[int, Meta(ge=0, le=2**62)]


class Checkpoint(Struct, frozen=True, forbid_unknown_fields=True, tag_field="format", tag=FORMAT):
    """A signed statement of the chain's end. The fields are signed, and stored, in this order."""

    seq: Annotated[int, Meta(ge=1, le=2**62)]
    hash: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    previous: _Count  # the seq of the checkpoint before, so that none can be left out
    time_ms: Annotated[int, Meta(ge=0, le=10**14)]
    key: Annotated[str, Meta(pattern=r"^[A-Za-z0-9+/]{43}=\Z")]
    # Set when `key` retires and hands over.
    next_key: Annotated[str, Meta(pattern=r"^([A-Za-z0-9+/]{43}=)?\Z")]
    signature: str

    @property
    def message(self) -> bytes:
        return "".join(f"{line}\n" for line in (FORMAT, *structs.astuple(self)[:-1])).encode()

    @property
    def is_genuine(self) -> bool:
        """Whether `key` made the signature. Whether to trust `key` is another question."""
        return is_signed(self.key, self.message, self.signature)

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


def sign(
    key: SigningKey, seq: int, head: str, previous: int, time_ms: int, next_key: str = ""
) -> Checkpoint:
    unsigned = Checkpoint(seq, head, previous, time_ms, key.public, next_key, "")
    return structs.replace(unsigned, signature=key.sign(unsigned.message))


def decode_checkpoint(data: bytes | str) -> Checkpoint:
    """Parses a checkpoint without checking its signature. Raises ValueError."""
    return msgspec.json.decode(data, type=Checkpoint)


CHECKPOINTS = "audit/checkpoints/"
SEGMENTS = "audit/entries/"
MAX_ENTRIES = 10_000
MAX_SEGMENT_BYTES = 4 * 1024 * 1024  # before compression
MAX_PACKED_BYTES = MAX_SEGMENT_BYTES + 64 * 1024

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
    """An object of compressed entries. `last` is the seq of the last one."""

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
            if self._count == MAX_ENTRIES or len(self._text) + len(line) > MAX_SEGMENT_BYTES:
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
    """Decompresses a segment within its size limit. Raises ValueError."""
    stream = zlib.decompressobj(_GZIP)
    try:
        text = stream.decompress(packed, MAX_SEGMENT_BYTES + 1)
    except zlib.error:
        raise ValueError("it is not valid gzip") from None
    if len(text) > MAX_SEGMENT_BYTES:
        raise ValueError(f"it unpacks to more than {MAX_SEGMENT_BYTES} bytes")
    if not stream.eof or stream.unused_data:
        raise ValueError("it is not exactly one gzip stream")
    return _decode_lines(text)
