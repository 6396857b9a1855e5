"""Entries for starts and reloads, each with the settings that differ from those last recorded."""

from importlib.metadata import version

import msgspec

from fairgate.audit.appending import append, draft
from fairgate.audit.events import own_event
from fairgate.audit.log import COMMIT_SECONDS, AuditLog
from fairgate.audit.settings import Settings, differences, redacted
from fairgate.config.diagnostics import ConfigError
from fairgate.config.schema import Config
from fairgate.store import Database, StoreError
from fairgate.store.database import WRITE_TIMEOUT


async def record_start(db: Database, config: Config) -> None:
    await _record(db, "gateway.started", config, {"version": version("fairgate")}, WRITE_TIMEOUT)


async def record_reload(db: Database, log: AuditLog, config: Config) -> None:
    try:
        await _record(db, "gateway.reloaded", config, {}, COMMIT_SECONDS)
    except StoreError:  # the next start or reload will show the differences
        log.note(own_event("gateway.reloaded", {"changes": None}))


async def record_failed_reload(
    log: AuditLog, running: Config, refused: Config | None, error: Exception
) -> None:
    # Not the error's text, which can quote the file.
    detail: dict[str, object] = {"error": type(error).__name__}
    if isinstance(error, ConfigError):
        detail["lines"] = sorted({each.line for each in error.diagnostics})[:100]
    if refused is not None:
        detail |= differences(redacted(running), redacted(refused))
    event = own_event("gateway.reload_failed", detail)
    if isinstance(error, StoreError):
        log.note(event)
    else:
        await log.append_or_note(event)


async def _record(
    db: Database, action: str, config: Config, detail: dict[str, object], timeout: float
) -> None:
    settings = redacted(config)
    async with db.transaction(timeout) as session:
        await session.lock("audit")
        rows = await session.fetch("SELECT configuration FROM audit_state")
        try:
            last = msgspec.json.decode(rows[0][0], type=Settings)
        except (IndexError, msgspec.DecodeError):  # the entry then lists every setting
            last = {}
        text = msgspec.json.encode(settings).decode()
        await session.execute("UPDATE audit_state SET configuration = $1", text)
        await append(session, [draft(own_event(action, detail | differences(last, settings)))])
