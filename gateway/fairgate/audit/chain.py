"""Entries and their hashes. No I/O. docs/audit.md gives the format, which must never change."""

from hashlib import sha256
from struct import Struct as Packing

from msgspec import Struct, structs

# What the first entry follows.
ORIGIN = "0" * 64

_length = Packing(">Q").pack


class Entry(Struct, gc=False, forbid_unknown_fields=True, tag_field="v", tag=1):
    """The fields are hashed in this order, which is also that of the table's columns."""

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
