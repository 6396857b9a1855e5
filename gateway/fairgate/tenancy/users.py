"""Finds, creates, disables and enables users.

A name is kept in one place, so that it can be erased; all else holds the random id.
"""

import secrets
from collections.abc import Collection
from datetime import datetime

from msgspec import Struct, structs

from fairgate.infra.store import Database, Session
from fairgate.infra.store.database import Row
from fairgate.records.audit.changes import change
from fairgate.tenancy.access import Reach
from fairgate.tenancy.revocation import ROLE_TABLES, STANDS_FOR_TOKENS, revoke_keys
from fairgate.tenancy.rows import (
    Source,
    Where,
    check_name,
    disabled,
    find_row,
    missing,
    moment,
    moment_or_none,
    now_ms,
    rows_among,
    taken,
    to_ms,
)
from fairgate.wire.errors import ApiError

_SELECT = "SELECT u.id, u.name, u.created_ms, u.disabled_ms FROM users u"


class User(Struct, frozen=True):
    id: str
    name: str
    created_at: datetime
    disabled_at: datetime | None


async def names_within(db: Database, ids: Collection[str], reach: Reach | None) -> dict[str, str]:
    """Returns the names for a few ids, leaving out the users who are out of reach."""
    where = _visible(reach)
    where.add(where.among("u.id", ids))
    return {row[0]: row[1] for row in await db.fetch(f"{_SELECT} WHERE {where}", *where.args)}


async def names_of(db: Database, ids: Collection[str]) -> dict[str, str]:
    """Returns the names for any number of ids, leaving out unknown ones."""
    rows = await rows_among(db, "SELECT id, name FROM users", "id", ids)
    return {row[0]: row[1] for row in rows}


async def find_user(source: Source, name: str, reach: Reach | None = None) -> User | None:
    where = _visible(reach)
    where.equal("u.name", name)
    rows = await source.fetch(f"{_SELECT} WHERE {where}", *where.args)
    return _user(rows[0]) if rows else None


async def get_user(source: Source, name: str) -> User:
    if (user := await find_user(source, name)) is None:
        raise missing("user", name)
    return user


async def check_enabled(source: Source, user: User) -> None:
    """Refuses a disabled user. It reads anew, since `user` was read before the change began."""
    query = "SELECT 1 FROM users WHERE id = $1 AND disabled_ms IS NULL"
    if not await find_row(source, query, user.id):
        raise disabled("user", user.name)


async def list_users(
    db: Database, reach: Reach | None, after: str | None, limit: int
) -> list[User]:
    return [_user(row) for row in await _visible(reach).page(db, _SELECT, "u.name", after, limit)]


async def create_user(db: Database, actor: str, name: str) -> User:
    """Creates a user, or refuses if the name is taken, even by a disabled one."""
    check_name("name", name)
    user = _new_user(name)
    async with change(db, actor=actor, action="user.created", target=user.id) as made:
        if await find_user(made.session, name):
            raise taken("user", name)
        await _insert(made.session, actor, user)
        made.after = {"disabled": False}
    return user


async def insert_user(session: Session, creator: str, name: str) -> User:
    """Creates a user for an identity provider, inside a transaction that records it."""
    user = _new_user(name)
    await _insert(session, creator, user)
    return user


async def enable_user(db: Database, actor: str, user: User) -> User:
    """Enables a user, who starts afresh: disabling took their roles, tokens and keys."""
    async with change(db, actor=actor, action="user.enabled", target=user.id) as made:
        session = made.session
        made.before = {"disabled": (await _reread(session, user)).disabled_at is not None}
        query = "SELECT 1 FROM scim_resources WHERE user_id = $1 AND NOT active"
        if await find_row(session, query, user.id):
            message = "The identity provider has deactivated this user. Activate them there."
            raise ApiError(409, "user_deactivated", message)
        query = "UPDATE users SET disabled_ms = NULL, deprovisioned = FALSE WHERE id = $1"
        await session.execute(query, user.id)
        made.after = {"disabled": False}
    return structs.replace(user, disabled_at=None)


async def disable_user(db: Database, actor: str, user: User) -> User:
    """Disables a user. If provisioning had done so, it can no longer enable them."""
    async with change(db, actor=actor, action="user.disabled", target=user.id) as made:
        session = made.session
        query = "SELECT 1 FROM users WHERE id = $1 AND (disabled_ms IS NULL OR deprovisioned)"
        if await find_row(session, query, user.id):
            query = "SELECT role, org, team FROM roles WHERE user_id = $1"
            made.before = {"disabled": False, "roles": await session.fetch(query, user.id)}
            await shut_out(session, user.id, deprovisioned=False)
            made.after = {"disabled": True, "roles": []}
        return await _reread(session, user)


async def shut_out(session: Session, user_id: str, *, deprovisioned: bool) -> None:
    """Disables a user, and ends their roles, sessions, tokens and keys."""
    await session.execute(
        "UPDATE users SET disabled_ms = COALESCE(disabled_ms, $2), deprovisioned = $3"
        " WHERE id = $1",
        *(user_id, now_ms(), deprovisioned),
    )
    for table in ROLE_TABLES:
        await session.execute(f"DELETE FROM {table} WHERE user_id = $1", user_id)
    await session.execute("DELETE FROM sessions WHERE actor = $1", user_id)
    query = "UPDATE admin_tokens SET revoked_ms = $2 WHERE user_id = $1 AND revoked_ms IS NULL"
    await session.execute(query, user_id, now_ms())
    await revoke_keys(session, "owner_id = $1", user_id)


def _new_user(name: str) -> User:
    return User(f"usr_{secrets.token_hex(12)}", name, moment(now_ms()), None)


async def _insert(session: Session, creator: str, user: User) -> None:
    await session.execute(
        "INSERT INTO users (id, name, created_ms, created_by) VALUES ($1, $2, $3, $4)",
        *(user.id, user.name, to_ms(user.created_at), creator),
    )


async def _reread(source: Source, user: User) -> User:
    row = await find_row(source, f"{_SELECT} WHERE u.id = $1", user.id)
    if row is None:
        raise missing("user", user.name)
    return _user(row)


def _visible(reach: Reach | None) -> Where:
    """Selects oneself, the users one created, and those with a role or a token's key in reach."""
    where = Where()
    if reach is not None:
        places = [(table, "user_id", "COALESCE(t.org, r.org)") for table in ROLE_TABLES]
        places.append((f"(SELECT * FROM api_keys WHERE {STANDS_FOR_TOKENS})", "owner_id", "t.org"))
        choices = [
            where.among("u.id", reach.user_ids),
            where.among("u.created_by", reach.user_ids) if reach.orgs else "FALSE",
        ]
        choices += (
            f"EXISTS (SELECT 1 FROM {table} r LEFT JOIN teams t ON t.name = r.team"
            f" WHERE r.{holder} = u.id"
            f" AND ({where.among(org, reach.orgs)} OR {where.among('r.team', reach.teams)}))"
            for table, holder, org in places
        )
        where.add(" OR ".join(choices))
    return where


def _user(row: Row) -> User:
    return User(row[0], row[1], moment(row[2]), moment_or_none(row[3]))
