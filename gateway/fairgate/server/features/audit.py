"""The audit log in a running gateway."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from functools import partial
from hashlib import sha256
from time import time

from fairgate.admin.handlers.audit import add_audit_routes
from fairgate.infra.store import StoreError
from fairgate.infra.telemetry.metrics import Labels
from fairgate.records.alerts.outbox import Alert
from fairgate.records.audit.configuration import record_start
from fairgate.records.audit.events import own_event
from fairgate.records.audit.upkeep import AuditUpkeep
from fairgate.records.exports.client import Exports
from fairgate.server.core import Core
from fairgate.server.tasks import Tasks

# At shutdown: for the last entry and its checkpoint, and again for them to reach the anchor.
CLOSE_SECONDS = 5.0
LOSS_SECONDS = 5.0

log = logging.getLogger("fairgate.audit")


async def add_audit(core: Core) -> None:
    """Records the start, and schedules the log's signing, anchoring and pruning."""
    live, db, tasks = core.live, core.backend.db, Tasks(core.peers.leads)
    upkeep = AuditUpkeep(db, Exports(core.sidecars["exporter"]), partial(_alarm, core))
    secrets, reported = live.secrets, 0

    def apply_config() -> None:
        nonlocal secrets
        old, secrets = secrets, live.secrets
        upkeep.configure(live.config, secrets.signing_key, secrets.previous_signing_key)
        names = [each.name for each in fields(old)]
        if changed := [name for name in names if getattr(old, name) != getattr(secrets, name)]:
            core.audit.note(own_event("gateway.secrets_changed", {"secrets": changed}))
        if secrets.signing_key != old.signing_key:
            start_signing()

    def start_signing() -> None:
        tasks.repeat("signing the audit log", checkpoint_interval, upkeep.checkpoint)

    def checkpoint_interval() -> float | None:
        return upkeep.settings.checkpoint_interval if upkeep.key else None

    def prune_interval() -> float | None:
        return upkeep.settings.prune_interval if upkeep.settings.retention else None

    async def report_losses() -> None:
        nonlocal reported
        if (dropped := core.audit.dropped) > reported:
            await core.audit.append(own_event("audit.dropped", {"count": dropped - reported}))
            reported = dropped
            subject = "Audit entries were dropped: they came faster than the store took them"
            await _alarm(core, "audit_dropped", int(time() // 3600), subject)

    async def close() -> None:
        await tasks.close()
        try:
            async with asyncio.timeout(CLOSE_SECONDS):
                await report_losses()
                await core.audit.flush()
                await core.audit.append(own_event("gateway.stopped"))
                await upkeep.checkpoint()
        except (StoreError, TimeoutError):
            log.error("the audit log could not record and sign this shutdown")
        else:
            with suppress(TimeoutError):  # the next start catches up
                await asyncio.wait_for(upkeep.anchor_all(retry=False), CLOSE_SECONDS)

    apply_config()
    live.on_change.append(apply_config)
    await record_start(db, live.config)
    core.stack.push_async_callback(close)
    await upkeep.checkpoint()
    add_audit_routes(core.router, db, upkeep.verify)
    _add_metrics(core, upkeep)
    start_signing()
    tasks.run("anchoring the audit log", upkeep.run_anchor())
    tasks.repeat_on_one("pruning the audit log", prune_interval, upkeep.prune)
    tasks.repeat("reporting lost audit entries", lambda: LOSS_SECONDS, report_losses)


async def _alarm(core: Core, kind: str, occasion: object, subject: str, **details: object) -> None:
    key = f"{kind}:{sha256(repr(occasion).encode()).hexdigest()[:32]}"
    await core.alerts.raise_alert(Alert(key, kind, subject, details))


def _add_metrics(core: Core, upkeep: AuditUpkeep) -> None:
    def age() -> Iterator[tuple[Labels, float]]:
        if upkeep.anchor and (arrived := upkeep.anchor.arrived):
            yield (), time() - arrived.time_ms / 1000

    def lag() -> Iterator[tuple[Labels, float]]:
        if upkeep.anchor:
            yield (), time() - upkeep.waiting_since if upkeep.waiting_since else 0

    sampled, audit = core.metrics.sampled, core.audit
    sampled("audit_failures_total", "Failed appends.", "", lambda: [((), audit.failures)])
    sampled("audit_dropped_total", "Entries that were lost.", "", lambda: [((), audit.dropped)])
    sampled(
        "guardrail_audit_dropped_total",
        "Lost entries of guardrails.",
        "",
        lambda: [((), audit.dropped_findings)],
    )
    sampled("audit_anchor_age_seconds", "Age of the newest anchored checkpoint.", "", age)
    sampled("audit_anchor_lag_seconds", "How long a checkpoint has awaited the anchor.", "", lag)
