"""Virtual keys. The store holds a secret's SHA-256, never the secret."""

import hashlib
import re
import secrets
import time
from datetime import UTC, datetime, timedelta
from typing import Literal

from msgspec import Struct, structs

from fairgate.store import Database, Session, change, storable
from fairgate.store.database import Row
from fairgate.wire.errors import ApiError, invalid, quoted

MAX_NAME_LENGTH = 200
MAX_PAGE = 10_000

_ID = re.compile(r"key_[0-9a-f]{24}")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SELECT = (
    "SELECT k.id, t.org, k.team, k.name, k.prefix, k.class, k.created_ms, k.revoked_ms"
    " FROM api_keys k JOIN teams t ON t.name = k.team"
)
_BY_DIGEST = f"{_SELECT} WHERE k.secret_sha256 = $1"


class NewKey(Struct, frozen=True, forbid_unknown_fields=True, rename={"class_": "class"}):
    team: str
    name: str = ""
    class_: Literal["interactive", "batch"] = "interactive"


class Key(Struct, frozen=True, rename={"class_": "class"}):
    """`prefix` is the start of the secret: enough for its holder to recognise it."""

    id: str
    org: str
    team: str
    name: str
    prefix: str
    class_: str
    created_at: datetime
    revoked_at: datetime | None


def new_secret() -> str:
    return "fg-" + secrets.token_urlsafe(32)


def digest_of(secret: str) -> bytes:
    # A header that is not UTF-8 arrives with lone surrogates in it.
    return hashlib.sha256(secret.encode("utf-8", "surrogatepass")).digest()


class Keys:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def create(
        self, actor: str, new: NewKey, *, secret: str | None = None
    ) -> tuple[Key, str]:
        """A given `secret` that is already known returns its key as it is, even if revoked."""
        if len(new.name) > MAX_NAME_LENGTH or not new.name.isprintable():
            raise invalid("name", f"name must be at most {MAX_NAME_LENGTH} printable characters.")
        if secret == "":
            raise invalid("secret", "A key's secret cannot be empty.")
        secret = secret or new_secret()
        key_id, digest = _new_id(), digest_of(secret).hex()
        async with change(self._db, actor=actor, action="key.created", target=key_id) as made:
            if known := await made.session.fetch(_BY_DIGEST, digest):
                return _key(known[0]), secret
            org = await _org_of(made.session, new.team)
            values = (new.team, new.name, _prefix(secret), new.class_, _now_ms())
            await made.session.execute(
                "INSERT INTO api_keys (id, secret_sha256, team, name, prefix, class, created_ms)"
                " VALUES ($1, $2, $3, $4, $5, $6, $7)",
                key_id,
                digest,
                *values,
            )
            made.after = key = _key((key_id, org, *values, None))
        return key, secret

    async def list(self, *, team: str | None, after: str | None, limit: int) -> list[Key]:
        """Oldest first, revoked keys included. `after` is the last id of the page before."""
        if not 1 <= limit <= MAX_PAGE:
            raise invalid("limit", f"limit must be between 1 and {MAX_PAGE}.")
        if after and not _ID.fullmatch(after):
            raise invalid("after", f"after must be a key's id, not {quoted(after)}.")
        where, args = "k.id > $2", [limit, after or ""]
        if team is not None:
            await _org_of(self._db, team)
            where, args = f"{where} AND k.team = $3", [*args, team]
        rows = await self._db.fetch(f"{_SELECT} WHERE {where} ORDER BY k.id LIMIT $1", *args)
        return [_key(row) for row in rows]

    async def revoke(self, actor: str, key_id: str) -> Key:
        """Revoking a key again changes nothing."""
        missing = ApiError(404, "key_not_found", f"No key has the id {quoted(key_id)}.")
        if not _ID.fullmatch(key_id):
            raise missing
        async with change(self._db, actor=actor, action="key.revoked", target=key_id) as made:
            rows = await made.session.fetch(f"{_SELECT} WHERE k.id = $1", key_id)
            if not rows:
                raise missing
            made.before = key = _key(rows[0])
            if key.revoked_at is None:
                now = _now_ms()
                await made.session.execute(
                    "UPDATE api_keys SET revoked_ms = $1 WHERE id = $2", now, key_id
                )
                key = structs.replace(key, revoked_at=_moment(now))
            made.after = key
        return key

    async def find(self, digest: bytes) -> Key | None:
        """The key in force whose secret has this digest."""
        rows = await self._db.fetch(f"{_BY_DIGEST} AND k.revoked_ms IS NULL", digest.hex())
        return _key(rows[0]) if rows else None


async def _org_of(source: Database | Session, team: str) -> str:
    query = "SELECT org FROM teams WHERE name = $1"
    if storable(team) and (rows := await source.fetch(query, team)):
        return str(rows[0][0])
    raise invalid("team", f"There is no team named {quoted(team)}.")


def _new_id() -> str:
    """Starts with the time, so that the order of ids is the order of creation."""
    return f"key_{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"


def _prefix(secret: str) -> str:
    # A secret chosen elsewhere may be too short to give any of it away.
    return secret[:7] if len(secret) >= 32 and secret.isprintable() else ""


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def _moment(ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=ms)


def _key(row: Row) -> Key:
    key_id, org, team, name, prefix, class_, created, revoked = row
    revoked_at = None if revoked is None else _moment(revoked)
    return Key(key_id, org, team, name, prefix, class_, _moment(created), revoked_at)
