"""Signs the end of the chain, and moves from one signing key to the next."""

from time import time

from msgspec import structs

from fairgate.audit.appending import HEAD, append, draft
from fairgate.audit.checkpoints import sign
from fairgate.audit.events import own_event
from fairgate.audit.rows import CHECKPOINT_COLUMNS, checkpoint_at_or_before
from fairgate.config.signing_keys import SigningKey
from fairgate.store import Session


class RetiredKey(Exception):
    """Another key has taken over, and verifiers would refuse what this one signed."""


async def sign_head(session: Session, key: SigningKey, previous: SigningKey | None = None) -> None:
    """Does nothing if all is signed. `previous` hands over to `key`, if it is still in charge."""
    await session.lock("audit")
    last = await checkpoint_at_or_before(session)
    signed, in_charge = (last.seq, last.next_key or last.key) if last else (0, key.public)
    if in_charge != key.public:
        if await session.fetch(
            "SELECT 1 FROM audit_checkpoints WHERE key = $1 LIMIT 1", key.public
        ):
            raise RetiredKey(f"the signing key {key.public} has been replaced by {in_charge}")
        keys = {"from": in_charge, "to": key.public}
        outgoing = previous if previous and previous.public == in_charge else None
        if outgoing:
            await append(session, [draft(own_event("audit.key_retired", keys))])
            signed = await _sign(session, outgoing, signed, key.public)
        detail = keys | {"handed_over": outgoing is not None}
        await append(session, [draft(own_event("audit.key_changed", detail))])
    await _sign(session, key, signed, "")


async def _sign(session: Session, key: SigningKey, signed: int, next_key: str) -> int:
    seq, head = next(iter(await session.fetch(HEAD)), (0, ""))
    if seq <= signed:
        return signed
    checkpoint = sign(key, seq, head, signed, int(time() * 1000), next_key)
    await session.execute(
        f"INSERT INTO audit_checkpoints ({CHECKPOINT_COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7)",
        *structs.astuple(checkpoint),
    )
    return checkpoint.seq
