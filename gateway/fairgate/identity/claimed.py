"""Roles that come from a person's claims.

The store remembers which role blocks matched. One counts only while the configuration still has it.
"""

from collections.abc import Iterable

from fairgate.config.schema.identity import RoleMap
from fairgate.store import Session, Table
from fairgate.tenancy.access import Role
from fairgate.tenancy.revocation import revoke_stranded_keys
from fairgate.tenancy.rows import Source

_COLUMNS = ("claim", "value", "role", "org", "team")
_TABLE = Table("claimed_roles", dict.fromkeys(("user_id", *_COLUMNS), "TEXT"))


async def claimed_roles(source: Source, user_id: str, blocks: Iterable[RoleMap]) -> list[Role]:
    """Those in force."""
    rows = await source.fetch(
        "SELECT c.claim, c.value, c.role, c.org, c.team, o.name FROM claimed_roles c"
        " LEFT JOIN teams t ON t.name = c.team LEFT JOIN orgs o ON o.name = COALESCE(t.org, c.org)"
        " WHERE c.user_id = $1 AND t.disabled_ms IS NULL AND o.disabled_ms IS NULL"
        " AND (c.team = '' OR t.declared)",
        user_id,
    )
    current = set(map(_row, blocks))
    return [Role(row[2], row[5], row[4] or None) for row in rows if tuple(row[:5]) in current]


async def remember(store: Session, user_id: str, matched: Iterable[RoleMap]) -> object | None:
    """Revokes the keys that needed a role which has gone. Describes the change, if there is one."""
    query = f"SELECT {', '.join(_COLUMNS)} FROM claimed_roles WHERE user_id = $1"
    before = {tuple(row) for row in await store.fetch(query, user_id)}
    after = set(map(_row, matched))
    if before == after:
        return None
    await store.execute("DELETE FROM claimed_roles WHERE user_id = $1", user_id)
    if after:
        await store.insert(_TABLE, [(user_id, *row) for row in after], "")
    await revoke_stranded_keys(store, "owner_id = $1", user_id)
    return {"before": _roles(before), "after": _roles(after)}


def _row(block: RoleMap) -> tuple[str, ...]:
    return block.claim, block.value, block.role, block.org or "", block.team or ""


def _roles(rows: set[tuple[str, ...]]) -> list[dict[str, str | None]]:
    roles = sorted({row[2:] for row in rows})
    return [{"role": role, "org": org or None, "team": team or None} for role, org, team in roles]
