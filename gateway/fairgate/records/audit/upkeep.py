"""The audit log's upkeep in a running gateway: signing, anchoring and pruning.

Signing puts a checkpoint at the end of the chain, and hands over from one key to the next. Pruning
deletes the start of the log up to a checkpoint, so that what remains still verifies.
"""

import asyncio
import logging
from collections.abc import Mapping
from time import time
from typing import Protocol

from msgspec import structs

from fairgate.infra.config.schema import Config
from fairgate.infra.config.schema.records import Audit
from fairgate.infra.config.signing_keys import SigningKey
from fairgate.infra.sidecars.client import SidecarError
from fairgate.infra.store import Database, Session
from fairgate.records.audit import rows
from fairgate.records.audit.anchor import Anchor, AnchorMismatch
from fairgate.records.audit.appending import HEAD, append_event
from fairgate.records.audit.events import PRUNED, own_event
from fairgate.records.audit.formats import sign
from fairgate.records.audit.rows import (
    CHECKPOINT_COLUMNS,
    MalformedCheckpoint,
    checkpoint_at_or_before,
)
from fairgate.records.audit.verify.database import verify_database
from fairgate.records.audit.verify.verdict import Problem, Report, Tampered, Unchecked
from fairgate.records.exports.client import Exports

# About how many entries one transaction deletes. It can only end at a checkpoint.
STEP = 10_000
STEP_SECONDS = 300.0

# Between looks at an export that is behind. The pause doubles from the first to the second.
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 10.0

log = logging.getLogger("fairgate.audit")


class Alarm(Protocol):
    async def __call__(self, kind: str, occasion: object, subject: str, **details: object) -> None:
        """Raises an alert, unless one of this kind and occasion has been raised before."""


class RetiredKey(Exception):
    """Another key has taken over, and verifiers would refuse what this one signed."""


class AuditUpkeep:
    """The jobs that the server schedules, with the current keys and anchor."""

    def __init__(self, db: Database, exports: Exports, alarm: Alarm) -> None:
        self.settings = Audit()
        self.key: SigningKey | None = None
        self.anchor: Anchor | None = None
        self.waiting_since: float | None = None  # of the oldest checkpoint not yet anchored
        self._db = db
        self._exports = exports
        self._alarm = alarm
        self._previous: SigningKey | None = None
        self._signed_with: SigningKey | None = None
        self._wakeup = asyncio.Event()

    def configure(
        self, config: Config, key: SigningKey | None, previous: SigningKey | None
    ) -> None:
        self.settings, self.key, self._previous = config.audit, key, previous
        export = next((each for each in config.export if each.name == config.audit.anchor), None)
        if export != (self.anchor and self.anchor.export):
            self.anchor = Anchor(self._db, self._exports, export) if export else None
            self.waiting_since = None
            self._wakeup.set()

    async def checkpoint(self) -> None:
        """Signs the new entries, or raises an alert if this key must not."""
        if (key := self.key) is None:
            return
        # A key that a reload has replaced is still at hand, and can hand over.
        previous = self._previous if self._signed_with in (None, key) else self._signed_with
        try:
            async with self._db.transaction() as session:
                await sign_head(session, key, previous)
        except (RetiredKey, MalformedCheckpoint) as error:
            await self._alarm("audit_not_signed", error, f"The audit log is not signed: {error}")
        else:
            self._signed_with = key
        self._wakeup.set()

    async def run_anchor(self) -> None:
        """Exports each new checkpoint, until it is cancelled."""
        while await self._wakeup.wait():
            await self.anchor_all()

    async def anchor_all(self, *, retry: bool = True) -> None:
        """Exports every checkpoint that waits. Without `retry`, it stops at the first problem."""
        pause, reported = FIRST_PAUSE, time()
        while True:
            self._wakeup.clear()
            if (anchor := self.anchor) is None:
                return
            try:
                advanced, problem = await self._export_next(anchor)
                self.waiting_since = since = await anchor.waiting_since()
                if (problem and not retry) or (since is None and not problem):
                    return
                if since and time() > max(since, reported) + self.settings.max_lag:
                    reported = time()
                    await self._report_lag(anchor, since, problem)
                if advanced:
                    pause = FIRST_PAUSE
                    continue
            except Exception as error:  # the store, above all; nothing may end the anchoring
                log.log(
                    logging.DEBUG if pause > FIRST_PAUSE else logging.WARNING,
                    "anchoring waits: %s",
                    error,
                )
            await asyncio.sleep(min(pause, self.settings.checkpoint_interval))
            pause = min(2 * pause, LONGEST_PAUSE)

    async def prune(self) -> None:
        """Deletes the entries past their retention, or raises an alert if that is unsafe."""
        await self.checkpoint()
        if self.key is None or not self.settings.retention:
            return
        try:
            anchored = await self.anchor.confirm() if self.anchor else None
            await prune(self._db, self.key, self.settings.retention, time(), anchored)
        except (SidecarError, Unchecked) as error:
            log.warning("the audit log is not pruned this time: %s", error)
        except (Tampered, AnchorMismatch, MalformedCheckpoint, RetiredKey) as error:
            subject = f"The audit log is not pruned: {error}"
            await self._alarm("audit_prune_refused", (int(time() // 86400), error), subject)
        self._wakeup.set()

    async def verify(self) -> Report:
        """Checks the database with this gateway's keys.

        Raises `StoreError`, `SidecarError` and `Unchecked`.
        """
        keys = {key.public for key in (self.key, self._signed_with) if key}
        try:
            anchor = await self.anchor.newest() if self.anchor else None
        except AnchorMismatch as error:
            return Report(problems=[Problem("malformed", 1, f"The anchor is unusable: {error}.")])
        return await verify_database(self._db, keys, anchor)

    async def _export_next(self, anchor: Anchor) -> tuple[bool, str]:
        """Returns whether a checkpoint has arrived, and the problem if there is one."""
        try:
            return await anchor.advance(), ""
        except SidecarError as error:
            return False, str(error)
        except AnchorMismatch as error:
            subject = f'The audit log contradicts the export "{anchor.export.name}": {error}'
            await self._alarm("audit_anchor_mismatch", error, subject, export=anchor.export.name)
            return False, str(error)

    async def _report_lag(self, anchor: Anchor, since: float, problem: str) -> None:
        name, waited = anchor.export.name, time() - since
        subject = f'An audit checkpoint has not reached the export "{name}" in {waited:.0f} s'
        subject += f": {problem}" if problem else ""
        occasion = (name, anchor.arrived.hash if anchor.arrived else since)
        await self._alarm(
            "audit_anchor_lag",
            occasion,
            subject,
            export=name,
            anchored_through=anchor.arrived and anchor.arrived.seq,
        )


async def sign_head(session: Session, key: SigningKey, previous: SigningKey | None = None) -> None:
    """Adds a checkpoint for the last entry, unless it has one.

    If `previous` signed the last checkpoint, it first hands over to `key`.
    """
    await session.lock("audit")
    last = await checkpoint_at_or_before(session)
    signed, current = (last.seq, last.next_key or last.key) if last else (0, key.public)
    if current != key.public:
        if await session.fetch(
            "SELECT 1 FROM audit_checkpoints WHERE key = $1 LIMIT 1", key.public
        ):
            raise RetiredKey(f"the signing key {key.public} has been replaced by {current}")
        keys = {"from": current, "to": key.public}
        outgoing = previous if previous and previous.public == current else None
        if outgoing:
            await append_event(session, own_event("audit.key_retired", keys))
            signed = await _sign(session, outgoing, signed, key.public)
        detail = keys | {"handed_over": outgoing is not None}
        await append_event(session, own_event("audit.key_changed", detail))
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


async def prune(
    db: Database, key: SigningKey, retention: Mapping[str, float], now: float, anchored: int | None
) -> None:
    """Deletes expired entries, never past `anchored`.

    Raises `Tampered` for a log that does not verify, since pruning would destroy the evidence.
    """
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
        done = await _delete_batch(db, min(done + STEP, cut.seq))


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
    """Records and signs the cut, without which a verifier refuses the missing start."""
    async with db.transaction() as session:
        await session.lock("audit")
        if await session.fetch("SELECT 1 FROM audit_state WHERE pruned_through < $1", through):
            await session.execute("UPDATE audit_state SET pruned_through = $1", through)
            detail = {"from": first, "through": through, "hash": head}
            await append_event(session, own_event(PRUNED, detail))
            await sign_head(session, key)


async def _delete_batch(db: Database, at_least: int) -> int:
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
