"""Takes a person's name off their random id. The id stays, and with it totals and the chain."""

import re
import secrets
from datetime import UTC, date, datetime, timedelta
from typing import Literal

import msgspec
from msgspec import Struct

from fairgate.audit.changes import change
from fairgate.audit.segments import SEGMENTS
from fairgate.config.schema import Config
from fairgate.identity.dossier import ACTORS
from fairgate.identity.scim.rows import drop
from fairgate.store import Database, Session
from fairgate.tenancy.fields import missing
from fairgate.tenancy.rows import find_row, moment
from fairgate.tenancy.users import User, shut_out

_ENTERPRISE = "urn:ietf:params:scim:schemas:extension:enterprise:2.0:User"
_DAY = timedelta(days=1)
# What is counted, and the statement that removes it. $1 is the user's id.
_REMOVALS = {
    "addresses": f"DELETE FROM audit_addresses WHERE actor IN ({ACTORS})",
    "allowlists": f"DELETE FROM allowlists WHERE kind = 'key' AND name IN ({ACTORS})",
    "identities": "DELETE FROM identities WHERE user_id = $1",
}
_LABELLED = {"api_keys": "owner_id", "admin_tokens": "user_id"}


class Remnant(Struct):
    """Objects that the gateway cannot change. `locked_until` is null if they have no lock."""

    kind: Literal["audit", "request_log"]
    export: str
    prefix: str
    holds: str
    first_day: date
    last_day: date
    locked_until: date | None


class Erasure(Struct):
    """`name` is what the user is called from now on."""

    id: str
    name: str
    removed: dict[str, int]
    remains: list[Remnant]


async def erase(db: Database, actor: str, user: User, config: Config) -> Erasure:
    remains, name = await _remnants(db, user, config), f"erased-{secrets.token_hex(8)}"
    async with change(db, actor=actor, action="user.erased", target=user.id) as made:
        store = made.session
        if not await find_row(store, "SELECT 1 FROM users WHERE name = $1", user.name):
            raise missing("user", user.name)
        await shut_out(store, user.id, deprovisioned=False)
        await store.execute("UPDATE users SET name = $2 WHERE id = $1", user.id, name)
        aliases = await _erase_scim(store, user.id)
        removed = {"scim_resources": int(aliases is not None)}
        removed["labels"] = await _erase_labels(store, user.id, {user.name, *(aliases or ())})
        for what, statement in _REMOVALS.items():
            removed[what] = len(await store.fetch(f"{statement} RETURNING 1", user.id))
        made.after = {"removed": removed, "remains": remains}
    return Erasure(user.id, name, removed, remains)


async def _erase_scim(store: Session, user_id: str) -> set[str] | None:
    """Returns the other names that the provider had for the person."""
    row = await find_row(
        store, "SELECT id, document FROM scim_resources WHERE user_id = $1", user_id
    )
    if row is None:
        return None
    await drop(store, row[0])
    query = "SELECT id, document FROM scim_resources WHERE STRPOS(document, $1) > 0"
    for other_id, text in await store.fetch(query, row[0]):
        other = msgspec.json.decode(text)
        if row[0] in str(other.get(_ENTERPRISE, {}).get("manager")):
            del other[_ENTERPRISE]["manager"]
            await store.execute(
                "UPDATE scim_resources SET document = $2, version = version + 1 WHERE id = $1",
                other_id,
                msgspec.json.encode(other).decode(),
            )
    own = msgspec.json.decode(row[1])
    names = [own.get("userName"), own.get("displayName"), own.get("name", {}).get("formatted")]
    return set(filter(None, [*names, *(email.get("value") for email in own.get("emails", ()))]))


async def _erase_labels(store: Session, user_id: str, names: set[str]) -> int:
    """Those of the person's own keys and tokens, and any other in which one of their names is."""
    words = "|".join(map(re.escape, names | {name.partition("@")[0] or name for name in names}))
    naming, count = re.compile(rf"(?<![^\W_])(?:{words})(?![^\W_])", re.IGNORECASE), 0
    for table, owner in _LABELLED.items():
        rows = await store.fetch(f"SELECT id, {owner}, name FROM {table} WHERE name <> ''")
        ids = [row[0] for row in rows if row[1] == user_id or naming.search(row[2])]
        await store.execute(f"UPDATE {table} SET name = '' WHERE id = ANY($1)", ids)
        count += len(ids)
    return count


async def _remnants(db: Database, user: User, config: Config) -> list[Remnant]:
    """As the configuration has it now: an export that it no longer names is not known."""
    exports, today, found = {each.name: each for each in config.export}, datetime.now(UTC), []

    def until(export: str, last: datetime) -> date | None:
        # An object is written, and its lock begins, a little after what it records.
        retention = exports[export].retention
        return (last + _DAY + timedelta(seconds=retention)).date() if retention else None

    if anchor := config.audit.anchor:
        prefix, span = f"{exports[anchor].prefix}{SEGMENTS}", (user.created_at.date(), today.date())
        found.append(Remnant("audit", anchor, prefix, "random ids", *span, until(anchor, today)))
    query = "SELECT team, MIN(day_ms), MAX(day_ms) FROM usage_days WHERE user_id = $1 GROUP BY team"
    used = await db.scan(query, user.id) if config.logging else ()
    for block in config.logging:
        if days := [moment(ms) for team, *ends in used if team in block.teams for ms in ends]:
            export = block.destination
            found.append(
                Remnant(
                    "request_log",
                    export,
                    f"{exports[export].prefix}requests/{block.name}/",
                    "random ids, prompts and answers" if block.content else "random ids",
                    min(days).date(),
                    max(days).date(),
                    until(export, max(days) + _DAY) if block.lock else None,
                )
            )
    return found
