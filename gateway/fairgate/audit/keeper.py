"""The log's upkeep in a running gateway: checkpoints, the anchor and pruning."""

import asyncio
import logging
from time import time
from typing import Protocol

from fairgate.audit.anchor import Anchor, AnchorMismatch
from fairgate.audit.pruning import prune
from fairgate.audit.rows import MalformedCheckpoint
from fairgate.audit.signing import RetiredKey, sign_head
from fairgate.audit.verify.database import verify_database
from fairgate.audit.verify.verdict import Problem, Report, Tampered, Unchecked
from fairgate.config.schema import Config
from fairgate.config.schema.audit import Audit
from fairgate.config.signing_keys import SigningKey
from fairgate.exports.client import Exports
from fairgate.sidecars.instance import SidecarError
from fairgate.store import Database

# Between looks at an export that is behind. The pause doubles from the first to the second.
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 10.0


class Alarm(Protocol):
    async def __call__(self, kind: str, occasion: object, subject: str, **details: object) -> None:
        """Of the alerts of one kind and occasion, only the first is raised."""


log = logging.getLogger("fairgate.audit")


class Keeper:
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
        self._news = asyncio.Event()

    def configure(
        self, config: Config, key: SigningKey | None, previous: SigningKey | None
    ) -> None:
        self.settings, self.key, self._previous = config.audit, key, previous
        export = next((each for each in config.export if each.name == config.audit.anchor), None)
        if export != (self.anchor and self.anchor.export):
            self.anchor = Anchor(self._db, self._exports, export) if export else None
            self.waiting_since = None
            self._news.set()

    async def checkpoint(self) -> None:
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
        self._news.set()

    async def run_anchor(self) -> None:
        while await self._news.wait():
            await self.anchor_all()

    async def anchor_all(self, *, insist: bool = True) -> None:
        """Until every checkpoint has arrived, or without `insist` until something is in the way."""
        pause, reported = FIRST_PAUSE, time()
        while True:
            self._news.clear()
            if (anchor := self.anchor) is None:
                return
            try:
                advanced, trouble = await self._push(anchor)
                self.waiting_since = since = await anchor.waiting_since()
                if (trouble and not insist) or (since is None and not trouble):
                    return
                if since and time() > max(since, reported) + self.settings.max_lag:
                    reported = time()
                    await self._report_lag(anchor, since, trouble)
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
        self._news.set()

    async def verify(self) -> Report:
        """Raises `StoreError`, `SidecarError` and `Unchecked`."""
        keys = {key.public for key in (self.key, self._signed_with) if key}
        try:
            anchor = await self.anchor.newest() if self.anchor else None
        except AnchorMismatch as error:
            return Report(problems=[Problem("malformed", 1, f"The anchor is unusable: {error}.")])
        return await verify_database(self._db, keys, anchor)

    async def _push(self, anchor: Anchor) -> tuple[bool, str]:
        """Whether a checkpoint has arrived, and what is in the way, if anything."""
        try:
            return await anchor.advance(), ""
        except SidecarError as error:
            return False, str(error)
        except AnchorMismatch as error:
            subject = f'The audit log contradicts the export "{anchor.export.name}": {error}'
            await self._alarm("audit_anchor_mismatch", error, subject, export=anchor.export.name)
            return False, str(error)

    async def _report_lag(self, anchor: Anchor, since: float, trouble: str) -> None:
        name, waited = anchor.export.name, time() - since
        subject = f'An audit checkpoint has not reached the export "{name}" in {waited:.0f} s'
        subject += f": {trouble}" if trouble else ""
        occasion = (name, anchor.arrived.hash if anchor.arrived else since)
        await self._alarm(
            "audit_anchor_lag",
            occasion,
            subject,
            export=name,
            anchored_through=anchor.arrived and anchor.arrived.seq,
        )
