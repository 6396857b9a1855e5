"""Replaces a key's secret. The key keeps its id, and with it its limits, budgets and history.

A replaced secret keeps its row after its deadline, so that it cannot be registered anew.
"""

from datetime import datetime

from fairgate.infra.store import Database, Session
from fairgate.records.audit.changes import change
from fairgate.tenancy.credentials import digest_of, new_secret, prefix_of
from fairgate.tenancy.key_records import active_key
from fairgate.tenancy.rows import (
    moment,
    now_ms,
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
    """Adds a secret that works from now on, beside the current one."""
    await session.execute(
        "INSERT INTO key_secrets (sha256, key_id, state) VALUES ($1, $2, 'staged')",
        digest_of(secret).hex(),
        key_id,
    )


async def withdraw_secret(session: Session, secret: str) -> None:
    await session.execute("DELETE FROM key_secrets WHERE sha256 = $1", digest_of(secret).hex())


async def is_staged(session: Session, secret: str) -> bool:
    """Says whether the secret is still staged, which any rotation of its key ends."""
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
