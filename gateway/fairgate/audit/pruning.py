"""Deletes the start of the log, up to a checkpoint, so that what remains still verifies."""

from collections.abc import Mapping

from fairgate.audit import rows
from fairgate.audit.appending import append, draft
from fairgate.audit.events import PRUNED, own_event
from fairgate.audit.signing import sign_head
from fairgate.audit.verify.database import verify_database
from fairgate.audit.verify.verdict import Tampered
from fairgate.config.signing_keys import SigningKey
from fairgate.store import Database

# About how many entries one transaction deletes. It can only end at a checkpoint.
STEP = 10_000
STEP_SECONDS = 300.0


async def prune(
    db: Database, key: SigningKey, retention: Mapping[str, float], now: float, anchored: int | None
) -> None:
    """Never past `anchored`. Raises `Tampered` rather than destroy the evidence."""
    extent = await rows.extent(db)
    if extent is None:
        return
    limit = await _last_expired(db, retention, now, extent[1])
    cut = await rows.checkpoint_at_or_before(
        db, limit if anchored is None else min(limit, anchored)
    )
    if cut is None or cut.seq < extent[0]:
        return
    if problems := (await verify_database(db, [key.public])).problems:
        raise Tampered(problems[0].reason, problems[0].seq, problems[0].message)
    await _announce(db, key, extent[0], cut.seq, cut.hash)
    done = extent[0] - 1
    while done < cut.seq:
        done = await _delete_some(db, min(done + STEP, cut.seq))


async def _last_expired(db: Database, retention: Mapping[str, float], now: float, last: int) -> int:
    kinds = list(retention)
    cases = " ".join(
        f"WHEN ${n} THEN {int((now - retention[kind]) * 1000)}" for n, kind in enumerate(kinds, 1)
    )
    kept = await db.scan(
        f"SELECT seq FROM audit_entries WHERE time_ms >= CASE kind {cases} ELSE time_ms END"
        " ORDER BY seq LIMIT 1",
        *kinds,
    )
    return int(kept[0][0]) - 1 if kept else last


async def _announce(db: Database, key: SigningKey, first: int, through: int, head: str) -> None:
    """A verifier accepts a missing start only if a signed entry has announced it."""
    async with db.transaction() as session:
        await session.lock("audit")
        if await session.fetch("SELECT 1 FROM audit_state WHERE pruned_through < $1", through):
            await session.execute("UPDATE audit_state SET pruned_through = $1", through)
            detail = {"from": first, "through": through, "hash": head}
            await append(session, [draft(own_event(PRUNED, detail))])
            await sign_head(session, key)


async def _delete_some(db: Database, at_least: int) -> int:
    async with db.transaction(STEP_SECONDS) as session:
        await session.lock("pruning")
        query = "SELECT MIN(seq) FROM audit_checkpoints WHERE seq >= $1"
        through = int((await session.fetch(query, at_least))[0][0])
        await session.execute("DELETE FROM audit_entries WHERE seq <= $1", through)
        # Handovers stay, since they lead from the first public key to the present one.
        query = "DELETE FROM audit_checkpoints WHERE seq < $1 AND next_key = ''"
        await session.execute(query, through)
        await session.execute("DELETE FROM audit_addresses WHERE last_seq <= $1", through)
    return through
