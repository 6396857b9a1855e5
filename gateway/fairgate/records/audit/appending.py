"""Adds entries to the chain, inside a transaction."""

import re
import secrets
from collections.abc import Sequence
from hashlib import sha256
from time import time

import msgspec
from msgspec import Struct, structs

from fairgate.infra.store import Session, Table
from fairgate.records.audit.events import WITHHELD, Event
from fairgate.records.audit.formats import ORIGIN, Entry, entry_hash

MAX_FIELD_CHARS = 1024
MAX_DETAIL_BYTES = 256 * 1024

ENTRIES = Table(
    "audit_entries",
    {field.name: "BIGINT" if field.type is int else "TEXT" for field in structs.fields(Entry)},
)
HEAD = "SELECT seq, hash FROM audit_entries ORDER BY seq DESC LIMIT 1"

_JSON = msgspec.json.Encoder(decimal_format="number")
# A key or a token is a valid name and a valid request id, so one can turn up anywhere.
_SECRET = re.compile(r"fga?-[A-Za-z0-9_-]{43}")


class Draft(Struct):
    """An entry that has no place in the chain yet. The store can refuse none of its values."""

    entry: Entry
    address: str


def draft(event: Event) -> Draft:
    """Turns an event into an entry, without secrets and within the size limits."""
    texts = (event.action, event.change, event.actor, event.target, event.org, event.team)
    action, change, actor, target, org, team = map(_storable, texts)
    entry = Entry(
        *(0, int(time() * 1000), event.kind, action, change, actor, target, org, team),
        *(_storable(event.request_id), "", event.status, _detail(event.detail)),
    )
    return Draft(entry, _storable(event.address))


async def append(session: Session, drafts: Sequence[Draft]) -> Entry:
    """Chains and inserts the drafts, and returns the last entry.

    Other writers wait from here until the transaction ends.
    """
    await session.lock("audit")
    seq, previous = next(iter(await session.fetch(HEAD)), (0, ORIGIN))
    ids = await _address_ids(session, drafts, seq + len(drafts))
    rows = []
    for one in drafts:
        entry = one.entry
        entry.seq = seq = seq + 1
        entry.address_id = ids.get((entry.actor, one.address), "")
        entry.hash = previous = entry_hash(previous, entry)
        rows.append(structs.astuple(entry))
    await session.insert(ENTRIES, rows, "")
    return drafts[-1].entry


async def append_event(session: Session, event: Event) -> None:
    """Appends one event, which commits or rolls back with the caller's transaction."""
    await append(session, [draft(event)])


async def _address_ids(
    session: Session, drafts: Sequence[Draft], last_seq: int
) -> dict[tuple[str, str], str]:
    """Gives each actor's address a random id.

    Each actor has ids of its own, so that erasing one person's leaves everybody else's.
    """
    pairs = {(one.entry.actor, one.address) for one in drafts if one.address}
    if not pairs:
        return {}
    marks = ", ".join(f"(${n}, ${n + 1}, ${n + 2}, $1)" for n in range(2, 3 * len(pairs), 3))
    rows = await session.fetch(
        f"INSERT INTO audit_addresses (id, actor, address, last_seq) VALUES {marks}"
        " ON CONFLICT (actor, address) DO UPDATE SET last_seq = excluded.last_seq"
        " RETURNING actor, address, id",
        last_seq,
        *(value for pair in pairs for value in (f"addr_{secrets.token_hex(10)}", *pair)),
    )
    return {(actor, address): address_id for actor, address, address_id in rows}


def _storable(text: str) -> str:
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    return _without_secrets(text).replace("\0", "\\x00")[:MAX_FIELD_CHARS]


def _detail(value: object) -> str:
    try:
        raw = _JSON.encode(value)
    except UnicodeEncodeError:
        return '{"omitted":"not valid Unicode"}'
    if len(raw) > MAX_DETAIL_BYTES:
        digest = sha256(raw).hexdigest()
        raw = _JSON.encode({"omitted": "too large", "bytes": len(raw), "sha256": digest})
    return _without_secrets(raw.decode())


def _without_secrets(text: str) -> str:
    return _SECRET.sub(WITHHELD, text) if "fg" in text else text
