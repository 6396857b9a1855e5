"""Everything that the store holds about one person."""

import re
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from fairgate.accounting.pricing import amount_text
from fairgate.audit.appending import ENTRIES
from fairgate.identity.people import Identity, identities_of
from fairgate.store import Database
from fairgate.tenancy.access import Reach, Role
from fairgate.tenancy.allowlists import Allowlist, list_allowlists
from fairgate.tenancy.key_records import SELECT_KEYS, Key, key_of
from fairgate.tenancy.roles import roles_of
from fairgate.tenancy.rows import find_row, moment
from fairgate.tenancy.tokens import Token, list_tokens
from fairgate.tenancy.users import User
from fairgate.wire.errors import invalid

PAGE_ROWS = 5000

_ALL = 2**31 - 1
_CURSOR = re.compile(r"([0-9]{1,18})\.([0-9]{1,18})\.([A-Za-z0-9_-]{0,128})")
_WHAT = ("team", "project", "key_id", "model", "unit")
_TOKENS = ("prompt_tokens", "completion_tokens", "cached_tokens")
_RECORD = (*_WHAT, *_TOKENS, "id", "route", "status", "latency_ms", "tags")
# The person's id, and those of their keys.
ACTORS = "SELECT CAST($1 AS TEXT) UNION SELECT id FROM api_keys WHERE owner_id = $1"


class SessionFacts(Struct):
    method: str
    created_at: datetime
    expires_at: datetime


class Dossier(Struct):
    """`requests` and `audit` come in pages: ask again with `after` until `next` is null."""

    user: User
    roles: list[Role]
    claims: list[dict[str, str]]
    identities: list[Identity]
    sessions: list[SessionFacts]
    tokens: list[Token]
    keys: list[Key]
    allowlists: list[Allowlist]
    scim: dict[str, Any] | None
    addresses: list[str]
    usage: list[dict[str, Any]]
    requests: list[dict[str, Any]]
    audit: list[dict[str, Any]]
    next: str | None


async def compile_dossier(db: Database, user: User, after: str | None) -> Dossier:
    if (cursor := _CURSOR.fullmatch(after or "0.0.")) is None:
        raise invalid("after", "'after' must be the 'next' of an earlier answer.")
    seq, time_ms, request_id, me = int(cursor[1]), int(cursor[2]), cursor[3], user.id
    audit = await _audit(db, me, seq)
    records = await db.scan(
        f"SELECT time_ms, cost, {', '.join(_RECORD)} FROM usage_records WHERE user_id = $1"
        f" AND (time_ms, id) > ($2, $3) ORDER BY time_ms, id LIMIT {PAGE_ROWS}",
        *(me, time_ms, request_id),
    )
    requests = [
        {"time": moment(ms), "cost": _amount(cost), **dict(zip(_RECORD, rest, strict=True))}
        for ms, cost, *rest in records
    ]
    place = (records[-1][0], requests[-1]["id"]) if records else (time_ms, request_id)
    following = f"{audit[-1]['seq'] if audit else seq}.{place[0]}.{place[1]}"
    claims = await db.fetch(
        "SELECT DISTINCT claim, value FROM claimed_roles WHERE user_id = $1", me
    )
    keys = await db.scan(f"{SELECT_KEYS} WHERE k.owner_id = $1 ORDER BY k.id", me)
    seen = await db.scan(
        f"SELECT DISTINCT address FROM audit_addresses WHERE actor IN ({ACTORS})", me
    )
    return Dossier(
        user=user,
        roles=await roles_of(db, me),
        claims=[{"claim": claim, "value": value} for claim, value in claims],
        identities=await identities_of(db, me),
        sessions=await _sessions(db, me),
        tokens=await list_tokens(db, user, None, _ALL),
        keys=[key_of(row) for row in keys],
        allowlists=await list_allowlists(db, Reach(user_ids=frozenset([me])), None, _ALL),
        scim=await _scim(db, me),
        addresses=sorted(row[0] for row in seen),
        usage=await _days(db, me),
        requests=requests,
        audit=audit,
        next=following if PAGE_ROWS in (len(audit), len(requests)) else None,
    )


async def _sessions(db: Database, user_id: str) -> list[SessionFacts]:
    query = "SELECT issuer, created_ms, expires_ms FROM sessions WHERE actor = $1 ORDER BY 2"
    return [
        SessionFacts("sso" if issuer else "ticket", moment(created), moment(expires))
        for issuer, created, expires in await db.fetch(query, user_id)
    ]


async def _scim(db: Database, user_id: str) -> dict[str, Any] | None:
    row = await find_row(db, "SELECT id, document FROM scim_resources WHERE user_id = $1", user_id)
    if row is None:
        return None
    groups = await db.fetch(
        "SELECT g.document FROM scim_members m JOIN scim_resources g ON g.id = m.group_id"
        " WHERE m.member_id = $1 ORDER BY g.name_key",
        row[0],
    )
    names = [msgspec.json.decode(group[0])["displayName"] for group in groups]
    return {"id": row[0], **msgspec.json.decode(row[1]), "groups": names}


async def _days(db: Database, user_id: str) -> list[dict[str, Any]]:
    names = (*_WHAT, "requests", *_TOKENS)
    sums = (
        f"CAST(SUM({name}) AS BIGINT)" for name in ("requests", *_TOKENS, "cost_high", "cost_low")
    )
    groups = ", ".join(("day_ms", *_WHAT))
    rows = await db.scan(
        f"SELECT {groups}, {', '.join(sums)} FROM usage_days WHERE user_id = $1 AND counts"
        f" GROUP BY {groups} ORDER BY {groups}",
        user_id,
    )
    return [
        {
            "day": _day(ms),
            **dict(zip(names, rest, strict=True)),
            "cost": _amount((high << 32) + low),
        }
        for ms, *rest, high, low in rows
    ]


async def _audit(db: Database, user_id: str, after: int) -> list[dict[str, Any]]:
    """What the person did, and what was done to them. Others' addresses are left out."""
    columns = ", ".join(f"e.{name}" for name in ENTRIES.columns)
    rows = await db.scan(
        f"SELECT a.address, {columns} FROM audit_entries e"
        f" LEFT JOIN audit_addresses a ON a.id = e.address_id AND a.actor IN ({ACTORS})"
        f" WHERE e.seq > $2 AND (e.actor IN ({ACTORS}) OR STRPOS(e.target || e.detail, $1) > 0)"
        f" ORDER BY e.seq LIMIT {PAGE_ROWS}",
        *(user_id, after),
    )
    entries = [dict(zip(("address", *ENTRIES.columns), row, strict=True)) for row in rows]
    for entry in entries:
        entry["time"] = moment(entry.pop("time_ms"))
        entry["detail"] = detail = msgspec.json.decode(entry["detail"])
        if entry["action"].startswith("scim.roles_"):
            detail["roles"] = [role for role in detail["roles"] if role["user"] == user_id]
    return entries


def _day(ms: int) -> date:
    return moment(ms).date()


def _amount(cost: int) -> Decimal:
    return Decimal(amount_text(cost))
