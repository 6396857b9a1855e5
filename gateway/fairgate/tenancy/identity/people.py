"""Maps a provider's subjects to the gateway's users.

A name counts once, at first sight, and only for a user whom no other subject of that provider has.
From then on the issuer and the subject decide, whatever the name becomes.
"""

import re
import secrets
from datetime import datetime
from hashlib import sha256
from typing import Literal

from msgspec import Struct

from fairgate.infra.config.values import NAME_PATTERN
from fairgate.infra.store import Database, Session
from fairgate.records.audit.appending import append_event
from fairgate.records.audit.changes import change
from fairgate.records.audit.events import Event
from fairgate.tenancy.revocation import STANDS_FOR_TOKENS
from fairgate.tenancy.rows import Source, find_row, moment, now_ms
from fairgate.tenancy.users import insert_user

Way = Literal["jwt", "sso"]


class Identity(Struct, frozen=True):
    issuer: str
    subject: str
    source: Way
    created_at: datetime


class Person(Struct, frozen=True):
    user_id: str | None  # None until the subject is bound for this `Way`
    disabled: bool  # a user of this subject is disabled, for either `Way`


def user_name(text: str) -> str:
    """Makes a valid user name of any text, such as a guest's `#EXT#`, always the same one."""
    if NAME_PATTERN.fullmatch(text):
        return text
    stem = re.sub(r"[^a-z0-9._@+-]", "_", text.lower()).lstrip("._@+-")[:100] or "user"
    return f"{stem}+{sha256(text.lower().encode()).hexdigest()[:16]}"


async def user_named(source: Source, name: str) -> str | None:
    """Finds a user by name in any case, since a provider's own protocols differ on it."""
    rows = await source.fetch("SELECT name, id FROM users WHERE LOWER(name) = $1", name.lower())
    ids: dict[str, str] = {row[0]: row[1] for row in rows}
    return ids.get(name) or (str(rows[0][1]) if len(rows) == 1 else None)


async def has_proxy_role_and_token(source: Source, user_id: str) -> bool:
    """Whether the user has a proxy role and an admin token, which a name alone must not get."""
    query = (
        "SELECT 1 FROM roles r JOIN admin_tokens t ON t.user_id = r.user_id"
        " WHERE r.user_id = $1 AND r.org = '' AND r.team = '' AND t.revoked_ms IS NULL LIMIT 1"
    )
    return bool(await source.fetch(query, user_id))


async def find_person(source: Source, way: Way, issuer: str, subject: str) -> Person:
    rows = await source.fetch(
        "SELECT i.source, u.id, u.disabled_ms FROM identities i JOIN users u ON u.id = i.user_id"
        " WHERE i.issuer = $1 AND i.subject = $2",
        issuer,
        subject,
    )
    users = {bound_by: user_id for bound_by, user_id, _ in rows}
    return Person(users.get(way), disabled=any(disabled_ms for _, _, disabled_ms in rows))


async def is_bound(source: Source, user_id: str, way: Way, issuer: str) -> bool:
    """Whether some subject of this issuer already maps to the user."""
    query = "SELECT 1 FROM identities WHERE user_id = $1 AND issuer = $2 AND source = $3"
    return await find_row(source, query, user_id, issuer, way) is not None


async def bind(store: Session, way: Way, issuer: str, subject: str, name: str) -> Person:
    """Finds or creates the subject's user. The caller holds the lock "changes"."""
    person = await find_person(store, way, issuer, subject)
    if person.user_id or person.disabled:
        return person
    name = user_name(name)
    # A sign-in never follows a token's user: the name in a token may be less well vouched for.
    user_id = (await find_person(store, "sso", issuer, subject)).user_id
    user_id = user_id or await user_named(store, name)
    if user_id:
        query = "SELECT 1 FROM users WHERE id = $1 AND disabled_ms IS NOT NULL"
        if await find_row(store, query, user_id):
            return Person(user_id, disabled=True)
        if await is_bound(store, user_id, way, issuer):
            user_id, name = None, f"{name[:110]}+{secrets.token_hex(6)}"
    detail = {"source": way, "issuer": issuer, "new_user": user_id is None}
    user_id = user_id or (await insert_user(store, way, name)).id
    await store.execute(
        "INSERT INTO identities (issuer, subject, source, user_id, created_ms)"
        " VALUES ($1, $2, $3, $4, $5)",
        *(issuer, subject, way, user_id, now_ms()),
    )
    if way == "sso" and (former := (await find_person(store, "jwt", issuer, subject)).user_id):
        # Their tokens came first, perhaps under another name. One person is one user.
        await move_identities(store, former, user_id)
    event = Event(kind="auth", action="identity.bound", actor=user_id, detail=detail)
    await append_event(store, event)
    return Person(user_id, disabled=False)


async def move_identities(
    store: Session, former_id: str, user_id: str, *, sso: bool = False
) -> None:
    """Moves a user's access-token subjects, and with `sso` their sign-ins, to another user.

    The tokens' key moves too, and with it its budgets and any revocation.
    """
    ids, which = (former_id, user_id), "" if sso else " AND source = 'jwt'"
    await store.execute(f"UPDATE identities SET user_id = $2 WHERE user_id = $1{which}", *ids)
    query = f"UPDATE api_keys SET owner_id = $2 WHERE owner_id = $1 AND {STANDS_FOR_TOKENS}"
    await store.execute(query, *ids)


async def identities_of(source: Source, user_id: str) -> list[Identity]:
    rows = await source.fetch(
        "SELECT issuer, subject, source, created_ms FROM identities WHERE user_id = $1"
        " ORDER BY created_ms",
        user_id,
    )
    return [
        Identity(issuer, subject, way, moment(created)) for issuer, subject, way, created in rows
    ]


async def unbind(db: Database, actor: str, user_id: str) -> list[Identity]:
    """Deletes a user's subjects, so that the next one with the user's name gets the user."""
    async with change(db, actor=actor, action="identity.unbound", target=user_id) as made:
        found = await identities_of(made.session, user_id)
        await made.session.execute("DELETE FROM identities WHERE user_id = $1", user_id)
        await made.session.execute("DELETE FROM claimed_roles WHERE user_id = $1", user_id)
        await made.session.execute(
            "DELETE FROM sessions WHERE actor = $1 AND issuer <> ''", user_id
        )
        made.before, made.after = {"identities": len(found)}, {"identities": 0}
    return found
