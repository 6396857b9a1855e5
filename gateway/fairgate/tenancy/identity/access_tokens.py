"""Stores the one key that stands for all of a person's access tokens.

It is a row like any key's, without a secret, so listings, budgets, allow-lists and reports need not
know the difference.
"""

import secrets

from msgspec import Struct, structs

from fairgate.infra.store import Database, Session
from fairgate.records.audit.appending import append_event
from fairgate.records.audit.changes import change
from fairgate.records.audit.events import Event
from fairgate.tenancy.credentials import JWT_KEY_PREFIX
from fairgate.tenancy.key_records import Key, get_key
from fairgate.tenancy.revocation import STANDS_FOR_TOKENS
from fairgate.tenancy.rows import Source, find_row, now_ms
from fairgate.wire.errors import ApiError

_OF_USER = f"owner_id = $1 AND {STANDS_FOR_TOKENS}"


class KeySettings(Struct, frozen=True):
    """The team and limits that the `jwt` block gives a token's key."""

    team: str
    project: str | None
    rpm: int
    tpm: int
    max_inflight: int


class TokenKey(Struct, frozen=True):
    id: str
    revoked: bool
    settings: KeySettings


async def find_token_key(source: Source, user_id: str) -> TokenKey | None:
    # Provisioning can merge two users, and then a revocation wins.
    row = await find_row(
        source,
        "SELECT id, revoked_ms, team, project, rpm, tpm, max_inflight FROM api_keys"
        f" WHERE {_OF_USER} ORDER BY revoked_ms IS NULL, id LIMIT 1",
        user_id,
    )
    return TokenKey(row[0], bool(row[1]), KeySettings(*row[2:])) if row else None


async def place_token_key(store: Session, user_id: str, org: str, wanted: KeySettings) -> TokenKey:
    """Creates the key, or moves it to where the person's token now belongs."""
    known = await find_token_key(store, user_id)
    if known and (known.revoked or known.settings == wanted):
        return known
    key_id = known.id if known else JWT_KEY_PREFIX + secrets.token_hex(12)
    await store.execute(
        "INSERT INTO api_keys (id, owner_id, created_ms, team, project, rpm, tpm, max_inflight,"
        " name, prefix, class, tags)"
        " VALUES ($1, $2, $3, $4, $5, $6, $7, $8, '', '', 'interactive', '[]')"
        " ON CONFLICT (id) DO UPDATE"
        " SET team = $4, project = $5, rpm = $6, tpm = $7, max_inflight = $8",
        *(key_id, user_id, now_ms(), *structs.astuple(wanted)),
    )
    event = Event(kind="auth", action="jwt.key_placed", actor=user_id, target=key_id, detail=wanted)
    event = structs.replace(event, org=org, team=wanted.team)
    await append_event(store, event)
    return TokenKey(key_id, False, wanted)


async def set_revoked(db: Database, actor: str, user_id: str, *, revoked: bool) -> Key:
    """Revokes or restores the key that stands for a user's access tokens."""
    action = "jwt.revoked" if revoked else "jwt.restored"
    async with change(db, actor=actor, action=action, target=user_id) as made:
        key = await find_token_key(made.session, user_id)
        if key is None:
            message = "This user has not used an access token yet. Disabling the user bars them."
            raise ApiError(404, "key_not_found", message)
        made.before, made.after = {"revoked": key.revoked}, {"revoked": revoked}
        if key.revoked != revoked:
            query = f"UPDATE api_keys SET revoked_ms = $2 WHERE {_OF_USER}"
            await made.session.execute(query, user_id, now_ms() if revoked else None)
        return await get_key(made.session, key.id)
