"""Grants and removes team roles to match SCIM's groups. Roles granted by hand are left alone."""

from collections import defaultdict
from collections.abc import Collection
from unicodedata import normalize

from fairgate.infra.config.schema.identity import Scim
from fairgate.infra.store import Database, Session, Table
from fairgate.records.audit.appending import append_event
from fairgate.records.audit.events import Event
from fairgate.tenancy.revocation import revoke_stranded_keys

ACTOR = "scim"
ROLES_PER_ENTRY = 1000

Grant = tuple[str, str, str]  # user id, role, team

_TEXTS = dict.fromkeys(("user_id", "role", "team", "org"), "TEXT")
_ROLES = Table("roles", _TEXTS | {"by_hand": "BOOLEAN", "provisioned": "BOOLEAN"})
# UNION drops what it has seen, so groups that contain each other end the walk.
_MEMBERSHIPS = """
WITH RECURSIVE above (user_id, group_id) AS (
    SELECT r.user_id, m.group_id FROM scim_resources r
    JOIN users u ON u.id = r.user_id JOIN scim_members m ON m.member_id = r.id
    WHERE r.active AND u.disabled_ms IS NULL {only}
    UNION
    SELECT a.user_id, m.group_id FROM above a JOIN scim_members m ON m.member_id = a.group_id
)
SELECT a.user_id, g.name_key FROM above a JOIN scim_resources g ON g.id = a.group_id
WHERE g.name_key = ANY($1)
"""


def name_key(name: str) -> str:
    """Normalises a name as SCIM compares names."""
    return normalize("NFC", normalize("NFC", name).lower())


async def reconcile(
    db: Database, settings: Scim, user_ids: Collection[str] | None = None
) -> set[str]:
    """Syncs the roles of these users, or of all. Returns those who have lost a role."""
    async with db.transaction() as store:
        await store.lock("changes")
        return await sync_roles(store, settings, user_ids)


async def sync_roles(store: Session, settings: Scim, user_ids: Collection[str] | None) -> set[str]:
    """Does the work of `reconcile` in a transaction that holds the lock "changes"."""
    only, args = ("", []) if user_ids is None else ("AND r.user_id = ANY($1)", [list(user_ids)])
    query = f"SELECT user_id, role, team FROM roles r WHERE provisioned {only}"
    held: set[Grant] = {(row[0], row[1], row[2]) for row in await store.fetch(query, *args)}
    wanted = await _wanted(store, settings, only.replace("$1", "$2"), args)
    granted, removed = sorted(wanted - held), sorted(held - wanted)
    if granted:
        await store.insert(
            _ROLES,
            [(*grant, "", False, True) for grant in granted],
            "ON CONFLICT (user_id, role, org, team) DO UPDATE SET provisioned = TRUE",
        )
    await _take_away(store, removed)
    for action, grants in (("scim.roles_granted", granted), ("scim.roles_removed", removed)):
        for start in range(0, len(grants), ROLES_PER_ENTRY):
            some = grants[start : start + ROLES_PER_ENTRY]
            detail = [{"user": user, "role": role, "team": team} for user, role, team in some]
            event = Event(kind="scim", action=action, actor=ACTOR, detail={"roles": detail})
            await append_event(store, event)
    return {user_id for user_id, _, _ in removed}


async def _wanted(store: Session, settings: Scim, only: str, args: list[list[str]]) -> set[Grant]:
    # A team that another organisation created through the API is not the one that the file means.
    query = "SELECT name FROM teams WHERE declared AND name = ANY($1)"
    teams = {row[0] for row in await store.fetch(query, [group.team for group in settings.group])}
    gives = defaultdict(list)
    for group in settings.group:
        if group.team in teams:
            gives[name_key(group.name)].append((group.role, group.team))
    rows = await store.fetch(_MEMBERSHIPS.format(only=only), list(gives), *args)
    return {(user_id, role, team) for user_id, name in rows for role, team in gives[name]}


async def _take_away(store: Session, grants: list[Grant]) -> None:
    holders = defaultdict(list)
    for user_id, role, team in grants:
        holders[role, team].append(user_id)
    theirs = "user_id = ANY($1) AND role = $2 AND team = $3"
    for pair, users in holders.items():
        await store.execute(f"DELETE FROM roles WHERE {theirs} AND NOT by_hand", users, *pair)
        await store.execute(f"UPDATE roles SET provisioned = FALSE WHERE {theirs}", users, *pair)
    for users in holders.values():
        await revoke_stranded_keys(store, "owner_id = ANY($1)", users)
