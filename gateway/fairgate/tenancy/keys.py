"""Virtual keys: creating and revoking them.

Replacing a key's secret. The key keeps its id, and with it its limits, budgets and history.

A replaced secret keeps its row after its deadline, so that it cannot be registered anew.
"""

from datetime import UTC, datetime
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from fairgate.infra.store import Database, Session
from fairgate.records.audit.changes import change
from fairgate.tenancy.callers import Credential, find_credential
from fairgate.tenancy.credentials import digest_of, new_secret, prefix_of
from fairgate.tenancy.key_records import Key, active_key, get_key
from fairgate.tenancy.revocation import may_own_keys, revoke_keys
from fairgate.tenancy.rows import (
    check_label,
    check_name,
    disabled,
    find_row,
    missing,
    moment,
    now_ms,
    ordered_id,
    pack,
    to_ms,
    too_many,
)
from fairgate.tenancy.teams import active_team, find_project
from fairgate.wire.errors import invalid, quoted

MAX_GUARDRAILS = 16
MAX_TAGS = 8
MAX_OWNED_KEYS = 100

_END_OF_CALENDAR = datetime(9999, 12, 31, 23, 59, 59, 999_999, tzinfo=UTC)


class NewKey(Struct, frozen=True, forbid_unknown_fields=True, rename={"class_": "class"}):
    """A limit of zero is none. `owner` is a user's name."""

    personal: ClassVar = ("name", "owner")  # kept out of the audit log

    team: str
    name: str = ""
    class_: Literal["interactive", "batch"] = "interactive"
    project: str | None = None
    owner: str | None = None
    rpm: Annotated[int, Meta(ge=0, le=10**9)] = 0
    tpm: Annotated[int, Meta(ge=0, le=10**12)] = 0
    max_inflight: Annotated[int, Meta(ge=0, le=10**6)] = 0
    tags: Annotated[tuple[str, ...], Meta(max_length=MAX_TAGS)] = ()
    policy: str | None = None
    guardrails: Annotated[tuple[str, ...], Meta(max_length=MAX_GUARDRAILS)] = ()
    expires_at: Annotated[datetime, Meta(tz=True)] | None = None


class Keys:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def create(
        self, actor: str, new: NewKey, *, secret: str | None = None
    ) -> tuple[Key, str]:
        """A given `secret` that is already known returns its key as it is, even if revoked."""
        _check(new)
        if secret == "":
            raise invalid("secret", "A key's secret cannot be empty.")
        secret = secret or new_secret()
        key_id, digest = ordered_id("key"), digest_of(secret).hex()
        async with change(self._db, actor=actor, action="key.created", target=key_id) as made:
            session = made.session
            query = "SELECT key_id FROM key_secrets WHERE sha256 = $1"
            if known := await find_row(session, query, digest):
                return await get_key(session, known[0]), secret
            # Changes take turns, so neither can be disabled between this check and the commit.
            await active_team(session, new.team, "team")
            await _check_project(session, new)
            await _insert(session, key_id, new, await _owner_id(session, new), secret)
            key = await get_key(session, key_id)
            made.after = key.for_the_log()
        return key, secret

    async def revoke(self, actor: str, key_id: str) -> Key:
        """Revoking a key again changes nothing."""
        async with change(self._db, actor=actor, action="key.revoked", target=key_id) as made:
            made.before = (await get_key(made.session, key_id)).for_the_log()
            await revoke_keys(made.session, "id = $1", key_id)
            # By its own id, the key of a person's access tokens is revoked as well.
            query = "UPDATE api_keys SET revoked_ms = $2 WHERE id = $1 AND revoked_ms IS NULL"
            await made.session.execute(query, key_id, now_ms())
            key = await get_key(made.session, key_id)
            made.after = key.for_the_log()
        return key

    async def find(self, digest: bytes) -> Credential | None:
        """What the secret with this digest is good for, if it is in force."""
        return await find_credential(self._db, digest)


def _check(new: NewKey) -> None:
    check_label("name", new.name)
    for tag in new.tags:
        check_name("tags", tag)
    if new.expires_at and not datetime.now(UTC) < new.expires_at <= _END_OF_CALENDAR:
        raise invalid("expires_at", "'expires_at' must be in the future, before the year 10000.")


async def _check_project(session: Session, new: NewKey) -> None:
    if new.project:
        project = await find_project(session, new.team, new.project)
        if project is None:
            raise missing("project", new.project, "project")
        if project.disabled_at:
            raise disabled("project", new.project, "project")


async def _owner_id(session: Session, new: NewKey) -> str | None:
    if not new.owner:
        return None
    row = await find_row(
        session,
        "SELECT u.id, (SELECT COUNT(*) FROM api_keys WHERE owner_id = u.id AND team = $2"
        f" AND revoked_ms IS NULL) FROM users u WHERE u.name = $1 AND {may_own_keys('u.id', '$2')}",
        new.owner,
        new.team,
    )
    if row is None:
        message = f"'owner' must be a member or an admin of the team; {quoted(new.owner)} is not."
        raise invalid("owner", message)
    if row[1] >= MAX_OWNED_KEYS:
        raise too_many(f"A user can own at most {MAX_OWNED_KEYS} keys in a team. Revoke one first.")
    return str(row[0])


async def _insert(
    session: Session, key_id: str, new: NewKey, owner_id: str | None, secret: str
) -> None:
    values = {
        "id": key_id,
        "team": new.team,
        "project": new.project or None,
        "owner_id": owner_id,
        "name": new.name,
        "prefix": prefix_of(secret),
        "class": new.class_,
        "rpm": new.rpm,
        "tpm": new.tpm,
        "max_inflight": new.max_inflight,
        "tags": pack(sorted(set(new.tags))),
        "policy": new.policy or None,
        "guardrails": pack(sorted(set(new.guardrails))),
        "created_ms": now_ms(),
        "expires_ms": to_ms(new.expires_at) if new.expires_at else None,
    }
    marks = ", ".join(f"${number}" for number in range(1, len(values) + 1))
    await session.execute(
        f"INSERT INTO api_keys ({', '.join(values)}) VALUES ({marks})", *values.values()
    )
    await session.execute(
        "INSERT INTO key_secrets (sha256, key_id, state) VALUES ($1, $2, 'current')",
        digest_of(secret).hex(),
        key_id,
    )


MAX_GRACE_HOURS = 720


async def rotate_key(db: Database, actor: str, key_id: str, grace_ms: int) -> tuple[str, datetime]:
    """Returns the new secret, and when the earlier ones stop working at the latest."""
    secret = new_secret()
    async with change(db, actor=actor, action="key.rotated", target=key_id) as made:
        made.before = {"prefix": (await active_key(made.session, key_id)).prefix}
        await stage_secret(made.session, key_id, secret)
        deadline = await promote_secret(made.session, key_id, secret, grace_ms)
        # What a schedule has delivered is about to stop working, so it is due again.
        await made.session.execute(
            "UPDATE key_schedules SET delivered_ms = NULL WHERE key_id = $1", key_id
        )
        made.after = {"prefix": prefix_of(secret), "previous_expires_at": deadline}
    return secret, deadline


async def stage_secret(session: Session, key_id: str, secret: str) -> None:
    """It works from now on, beside the current one."""
    await session.execute(
        "INSERT INTO key_secrets (sha256, key_id, state) VALUES ($1, $2, 'staged')",
        digest_of(secret).hex(),
        key_id,
    )


async def withdraw_secret(session: Session, secret: str) -> None:
    await session.execute("DELETE FROM key_secrets WHERE sha256 = $1", digest_of(secret).hex())


async def is_staged(session: Session, secret: str) -> bool:
    """False once the key has been rotated to any secret since this one was staged."""
    query = "SELECT 1 FROM key_secrets WHERE sha256 = $1 AND state = 'staged'"
    return bool(await session.fetch(query, digest_of(secret).hex()))


async def promote_secret(session: Session, key_id: str, secret: str, grace_ms: int) -> datetime:
    """Makes a staged secret the current one. All others end within the grace period."""
    deadline = now_ms() + grace_ms
    await session.execute(
        "UPDATE key_secrets SET state = 'replaced', expires_ms = $2"
        " WHERE key_id = $1 AND (expires_ms IS NULL OR expires_ms > $2)",
        key_id,
        deadline,
    )
    await session.execute(
        "UPDATE key_secrets SET state = 'current', expires_ms = NULL WHERE sha256 = $1",
        digest_of(secret).hex(),
    )
    await session.execute(
        "UPDATE api_keys SET prefix = $1 WHERE id = $2", prefix_of(secret), key_id
    )
    return moment(deadline)
