"""Setting and clearing a key's scheduled rotation."""

from msgspec import Struct

from fairgate.audit.changes import change
from fairgate.config.schema import KeyRotation
from fairgate.config.vault import VaultField, parse_reference
from fairgate.store import Database, Session
from fairgate.tenancy.fields import HOUR_MS, duration_ms
from fairgate.tenancy.key_records import Key, active_key, get_key
from fairgate.tenancy.key_secrets import MAX_GRACE_HOURS
from fairgate.tenancy.rows import find_row
from fairgate.wire.errors import ApiError, invalid

MAX_EVERY_HOURS = 8784


class NewSchedule(Struct, frozen=True, forbid_unknown_fields=True):
    """`every` of "0s" clears the schedule."""

    every: str
    grace_period: str = ""
    target: str = ""


def target_field(target: str, team: str, settings: KeyRotation) -> VaultField:
    """Raises ValueError unless this team may write there."""
    field = parse_reference(target)
    if field.version is not None:
        raise ValueError("a version cannot be written; remove ?version")
    folder = f"vault:{settings.vault_prefix}/{team}/"
    if not str(field).startswith(folder):
        raise ValueError(f"it must lie under {folder}")
    return field


async def set_schedule(
    db: Database, actor: str, key_id: str, new: NewSchedule, settings: KeyRotation | None
) -> Key:
    every = duration_ms("every", new.every, max_hours=MAX_EVERY_HOURS)
    grace = duration_ms("grace_period", new.grace_period, max_hours=MAX_GRACE_HOURS)
    if not new.every or 0 < every < HOUR_MS:
        raise invalid("every", "'every' must be at least 1h, or 0s to clear the schedule.")
    if every and not 0 < grace < every:
        raise invalid("grace_period", "'grace_period' must be above 0 and shorter than 'every'.")
    async with change(db, actor=actor, action="key.rotation_scheduled", target=key_id) as made:
        key = await active_key(made.session, key_id)
        made.before = key.rotation
        if every:
            await _save(made.session, key_id, _target(new.target, key.team, settings), every, grace)
        else:
            await made.session.execute("DELETE FROM key_schedules WHERE key_id = $1", key_id)
        key = await get_key(made.session, key_id)
        made.after = key.rotation
    return key


def _target(text: str, team: str, settings: KeyRotation | None) -> str:
    if settings is None:
        message = "Scheduled rotation needs a key_rotation block in the gateway's configuration."
        raise ApiError(409, "rotation_not_configured", message)
    try:
        return str(target_field(text, team, settings))
    except ValueError as error:
        raise invalid("target", f"'target' cannot be used: {error}.") from None


async def _save(session: Session, key_id: str, target: str, every: int, grace: int) -> None:
    query = "SELECT 1 FROM key_schedules WHERE target = $1 AND key_id <> $2"
    if await find_row(session, query, target, key_id):
        message = "Another key is delivered to this 'target'. Choose a different path or field."
        raise ApiError(409, "target_taken", message, param="target")
    await session.execute(
        "INSERT INTO key_schedules (key_id, target, every_ms, grace_ms) VALUES ($1, $2, $3, $4)"
        " ON CONFLICT (key_id) DO UPDATE SET target = $2, every_ms = $3, grace_ms = $4,"
        " delivered_ms = CASE WHEN key_schedules.target = $2 THEN key_schedules.delivered_ms END",
        key_id,
        target,
        every,
        grace,
    )
