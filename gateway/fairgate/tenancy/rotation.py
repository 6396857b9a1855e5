"""Scheduled rotation. Wherever it stops, the secret that is in Vault works.

1. Claim the key, and stage a new secret: it works, and the current one gets no deadline yet.
2. Write it to Vault.
3. Make it current and start the grace period, unless the key was rotated in the meantime.

If Vault refuses the write, the staged secret is withdrawn. After a crash or a lost answer it may
be in Vault, so it keeps working until a later rotation replaces it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import Struct

from fairgate.audit.changes import Change, change
from fairgate.config.local_secrets import SecretError
from fairgate.config.schema import Config, KeyRotation, Vault
from fairgate.config.vault import write_field
from fairgate.config.vault.answer import VaultUnavailable
from fairgate.store import Database
from fairgate.tenancy import key_secrets
from fairgate.tenancy.authenticator import Authenticator
from fairgate.tenancy.credentials import new_secret, prefix_of
from fairgate.tenancy.key_records import get_key
from fairgate.tenancy.rows import now_ms
from fairgate.tenancy.schedules import target_field

ACTOR = "schedule"
# Far longer than a write to Vault can take. After a crash, the key is retried once this is over.
CLAIM_MS = 300_000

_DUE = (
    "FROM key_schedules r JOIN api_keys k ON k.id = r.key_id WHERE r.claimed_until_ms <= $1"
    " AND (r.delivered_ms IS NULL OR r.delivered_ms + r.every_ms <= $1)"
    " AND (k.expires_ms IS NULL OR k.expires_ms > $1)"
)
_CLAIM_UNTIL = "UPDATE key_schedules SET claimed_until_ms = $1 WHERE key_id = $2"

log = logging.getLogger("fairgate")


class _Delivery(Struct, frozen=True):
    key_id: str
    secret: str
    team: str
    target: str
    grace_ms: int


async def rotate_due_keys(db: Database, authenticator: Authenticator, config: Config) -> None:
    """One pass. Vault's failures are logged and left for the next; raises `StoreError`."""
    if config.key_rotation is None or config.vault is None:
        return
    # The one that was tried last goes last, so that it cannot keep the others waiting.
    due = await db.fetch(f"SELECT r.key_id {_DUE} ORDER BY r.claimed_until_ms", now_ms())
    for (key_id,) in due:
        if (delivery := await _claim(db, key_id)) is None:
            continue
        try:
            await _write(delivery, config.vault, config.key_rotation)
        except SecretError as error:
            log.warning("key %s was not rotated, and keeps its secret: %s", key_id, error)
            await _give_up(db, delivery, error)
            if isinstance(error, VaultUnavailable):
                return
        else:
            await _finish(db, authenticator, delivery)


@asynccontextmanager
async def _change(db: Database, action: str, key_id: str) -> AsyncIterator[Change]:
    async with change(db, actor=ACTOR, action=action, target=key_id) as made:
        key = await get_key(made.session, key_id)
        made.org, made.team = key.org, key.team
        yield made


async def _claim(db: Database, key_id: str) -> _Delivery | None:
    """None if another process has been quicker."""
    async with _change(db, "key.rotation_started", key_id) as made:
        rows = await made.session.fetch(
            f"SELECT k.team, r.target, r.grace_ms {_DUE} AND r.key_id = $2", now_ms(), key_id
        )
        if not rows:
            return None
        delivery = _Delivery(key_id, new_secret(), *rows[0])
        await made.session.execute(_CLAIM_UNTIL, now_ms() + CLAIM_MS, key_id)
        await key_secrets.stage_secret(made.session, key_id, delivery.secret)
        made.after = {"prefix": prefix_of(delivery.secret), "target": delivery.target}
    return delivery


async def _write(delivery: _Delivery, vault: Vault, settings: KeyRotation) -> None:
    try:
        # Checked again, since `vault_prefix` may have changed.
        field = target_field(delivery.target, delivery.team, settings)
    except ValueError as error:
        raise SecretError(f"cannot write {delivery.target}: {error}") from None
    await asyncio.to_thread(write_field, vault, field, delivery.secret)


async def _give_up(db: Database, delivery: _Delivery, error: SecretError) -> None:
    key_id = delivery.key_id
    async with _change(db, "key.rotation_failed", key_id) as made:
        if not isinstance(error, VaultUnavailable):
            await key_secrets.withdraw_secret(made.session, delivery.secret)
        await made.session.execute(_CLAIM_UNTIL, now_ms(), key_id)
        made.after = {"target": delivery.target, "reason": str(error)}


async def _finish(db: Database, authenticator: Authenticator, delivery: _Delivery) -> None:
    key_id, secret, target = delivery.key_id, delivery.secret, delivery.target
    with authenticator.changing(lambda caller: caller.key_id == key_id):
        async with _change(db, "key.rotated", key_id) as made:
            session = made.session
            await session.execute(_CLAIM_UNTIL, now_ms(), key_id)
            # Whichever key has the target now is due, unless this turns out to be its secret.
            await session.execute(
                "UPDATE key_schedules SET delivered_ms = NULL WHERE target = $1", target
            )
            if not await key_secrets.is_staged(session, secret):
                return
            deadline = await key_secrets.promote_secret(session, key_id, secret, delivery.grace_ms)
            await session.execute(
                "UPDATE key_schedules SET delivered_ms = $1 WHERE key_id = $2 AND target = $3",
                now_ms(),
                key_id,
                target,
            )
            made.after = {"prefix": prefix_of(secret), "previous_expires_at": deadline}
