"""People. A name is kept in one place, so that it can be erased; all else holds the random id."""

import secrets
from collections.abc import Collection
from datetime import datetime

from msgspec import Struct, structs

from fairgate.audit.changes import change
from fairgate.store import Database
from fairgate.store.database import Row
from fairgate.tenancy.access import Reach
from fairgate.tenancy.fields import check_name, disabled, missing, taken
from fairgate.tenancy.revocation import revoke_keys
from fairgate.tenancy.rows import (
    Source,
    Where,
    find_row,
    moment,
    moment_or_none,
    now_ms,
    rows_among,
)

_SELECT = "SELECT u.id, u.name, u.created_ms, u.disabled_ms FROM users u"


class User(Struct, frozen=True):
    id: str
    name: str
    created_at: datetime
    disabled_at: datetime | None


async def names_within(db: Database, ids: Collection[str], reach: Reach | None) -> dict[str, str]:
    """For a few ids. Those of users who are out of reach are left out."""
    where = _visible(reach)
    where.add(where.among("u.id", ids))
    return {row[0]: row[1] for row in await db.fetch(f"{_SELECT} WHERE {where}", *where.args)}


async def names_of(db: Database, ids: Collection[str]) -> dict[str, str]:
    """Unknown ids are left out."""
    rows = await rows_among(db, "SELECT id, name FROM users", "id", ids)
    return {row[0]: row[1] for row in rows}


async def find_user(source: Source, name: str, reach: Reach | None = None) -> User | None:
    where = _visible(reach)
    where.equal("u.name", name)
    rows = await source.fetch(f"{_SELECT} WHERE {where}", *where.args)
    return _user(rows[0]) if rows else None


async def check_enabled(source: Source, user: User) -> None:
    """For use inside a change, since `user` was read before it began."""
    query = "SELECT 1 FROM users WHERE id = $1 AND disabled_ms IS NULL"
    if not await find_row(source, query, user.id):
        raise disabled("user", user.name)


async def list_users(
    db: Database, reach: Reach | None, after: str | None, limit: int
) -> list[User]:
    return [_user(row) for row in await _visible(reach).page(db, _SELECT, "u.name", after, limit)]


async def create_user(db: Database, actor: str, name: str) -> User:
    """Never touches an existing user, whether enabled or not."""
    check_name("name", name)
    row = (f"usr_{secrets.token_hex(12)}", name, now_ms())
    async with change(db, actor=actor, action="user.created", target=row[0]) as made:
        if await find_user(made.session, name):
            raise taken("user", name)
        await made.session.execute(
            "INSERT INTO users (id, name, created_ms, created_by) VALUES ($1, $2, $3, $4)",
            *row,
            actor,
        )
        made.after = {"disabled": False}
    return _user((*row, None))


async def enable_user(db: Database, actor: str, user: User) -> User:
    """They start afresh: disabling took their roles, tokens and keys."""
    async with change(db, actor=actor, action="user.enabled", target=user.id) as made:
        made.before = {"disabled": (await _reread(made.session, user)).disabled_at is not None}
        await made.session.execute("UPDATE users SET disabled_ms = NULL WHERE id = $1", user.id)
        made.after = {"disabled": False}
    return structs.replace(user, disabled_at=None)


async def disable_user(db: Database, actor: str, user: User) -> User:
    async with change(db, actor=actor, action="user.disabled", target=user.id) as made:
        session, now = made.session, now_ms()
        user = await _reread(session, user)
        if user.disabled_at:
            return user
        await session.execute("UPDATE users SET disabled_ms = $1 WHERE id = $2", now, user.id)
        roles = await session.fetch("SELECT role, org, team FROM roles WHERE user_id = $1", user.id)
        await session.execute("DELETE FROM roles WHERE user_id = $1", user.id)
        await session.execute(
            "UPDATE admin_tokens SET revoked_ms = $1 WHERE user_id = $2 AND revoked_ms IS NULL",
            now,
            user.id,
        )
        await revoke_keys(session, "owner_id = $1", user.id)
        made.before = {"disabled": False, "roles": roles}
        made.after = {"disabled": True, "roles": []}
    return structs.replace(user, disabled_at=moment(now))


async def _reread(source: Source, user: User) -> User:
    row = await find_row(source, f"{_SELECT} WHERE u.id = $1", user.id)
    if row is None:
        raise missing("user", user.name)
    return _user(row)


def _visible(reach: Reach | None) -> Where:
    """Oneself, the users one has created, and those with a role within reach."""
    where = Where()
    if reach is not None:
        choices = (
            where.among("u.id", reach.user_ids),
            where.among("u.created_by", reach.user_ids) if reach.orgs else "FALSE",
            "EXISTS (SELECT 1 FROM roles r LEFT JOIN teams t ON t.name = r.team"
            f" WHERE r.user_id = u.id AND ({where.among('COALESCE(t.org, r.org)', reach.orgs)}"
            f" OR {where.among('r.team', reach.teams)}))",
        )
        where.add(" OR ".join(choices))
    return where


def _user(row: Row) -> User:
    return User(row[0], row[1], moment(row[2]), moment_or_none(row[3]))
