"""A key as listings and changes show it, and its row in `api_keys`.

The row follows `NewKey`: each of its fields is stored in, and read from, the column of its name.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct, structs

from fairgate.infra.store import storable
from fairgate.infra.store.database import Row
from fairgate.records.audit.events import WITHHELD
from fairgate.tenancy.access import Scope
from fairgate.tenancy.credentials import JWT_KEY_PREFIX
from fairgate.tenancy.rows import (
    Source,
    duration_text,
    find_row,
    missing,
    moment,
    moment_or_none,
    pack,
    to_ms,
    unpack,
)
from fairgate.wire.admin.fields import Input, Kind, inputs_of
from fairgate.wire.admin.keys import KeySettings, NewKey
from fairgate.wire.errors import ApiError, invalid

# For the kinds of field that a column does not hold as they are.
_TO_COLUMN: dict[Kind, Callable[[Any], object]] = {
    "list": lambda items: pack(sorted(set(items))),
    "time": to_ms,
    "amount": str,
}
_FROM_COLUMN: dict[Kind, Callable[[Any], object]] = {
    "list": unpack,
    "time": moment,
    "amount": Decimal,
    "switch": bool,  # SQLite gives 0 or 1
}


def _column(field: Input) -> str:
    return f"{field.name.removesuffix('_at')}_ms" if field.kind == "time" else field.name


# The owner is stored by id, so that their name can be erased.
_STORED = {_column(field): field for field in inputs_of(NewKey) if field.name != "owner"}
_SELECTED = (
    *(f"k.{column}" for column in (*_STORED, "id", "owner_id", "prefix")),
    *("k.created_ms", "k.revoked_ms", "t.org", "u.name"),
    *("r.target", "r.every_ms", "r.grace_ms", "r.delivered_ms"),
)
SELECT_KEYS = (
    f"SELECT {', '.join(_SELECTED)}"
    " FROM api_keys k JOIN teams t ON t.name = k.team LEFT JOIN users u ON u.id = k.owner_id"
    " LEFT JOIN key_schedules r ON r.key_id = k.id"
)


class Schedule(Struct, frozen=True):
    """`delivered_at` is null while the target is waiting for a secret."""

    every: str
    grace_period: str
    target: str
    delivered_at: datetime | None


class Key(KeySettings, frozen=True):
    """`prefix` is the start of the secret: enough for its holder to recognise it."""

    id: str
    org: str
    team: str
    owner_id: str | None
    name: str
    prefix: str
    created_at: datetime
    revoked_at: datetime | None
    rotation: Schedule | None

    @property
    def scope(self) -> Scope:
        return Scope(self.org, self.team, self.owner_id)

    @property
    def has_secret(self) -> bool:
        """False for the key that stands for its owner's access tokens."""
        return not self.id.startswith(JWT_KEY_PREFIX)

    @property
    def state(self) -> Literal["active", "revoked", "expired"]:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= datetime.now(UTC) else "active"

    def check_in_force(self) -> None:
        if self.state == "revoked":
            raise ApiError(409, "key_revoked", "This key has been revoked.")
        if self.state == "expired":
            raise ApiError(409, "key_expired", "This key has expired.")

    def for_the_log(self) -> "Key":
        """Returns a copy for the audit log, which names people by id only."""
        personal = (each.attribute for each in inputs_of(NewKey) if each.personal)
        withheld = {name: getattr(self, name) and WITHHELD for name in personal}
        return structs.replace(self, **withheld | {"owner": None})


async def find_key(source: Source, key_id: str) -> Key | None:
    row = await find_row(source, f"{SELECT_KEYS} WHERE k.id = $1", key_id)
    return key_of(row) if row else None


async def get_key(source: Source, key_id: str) -> Key:
    key = await find_key(source, key_id)
    if key is None:
        raise missing("key", key_id)
    return key


async def active_key(source: Source, key_id: str) -> Key:
    """Returns the key, or refuses if its secret cannot be replaced."""
    key = await get_key(source, key_id)
    if not key.has_secret:
        raise ApiError(409, "key_has_no_secret", "This key stands for a person's access tokens.")
    key.check_in_force()
    return key


def columns_of(new: NewKey) -> dict[str, object]:
    """Returns what is stored of a new key's fields, by column."""
    columns = {}
    for column, field in _STORED.items():
        value = getattr(new, field.attribute)
        if value == "" and field.default is None:
            value = None
        if isinstance(value, str) and not storable(value):
            raise invalid(field.name, f"'{field.name}' has a character that cannot be stored.")
        columns[column] = _converted(_TO_COLUMN, field, value)
    return columns


def key_of(row: Row) -> Key:
    """Reads a row of `SELECT_KEYS`.

    Not through `msgspec.convert`, which would hold old rows to today's limits on new keys.
    """
    values = dict(zip(_SELECTED, row, strict=True))
    fields = {
        field.attribute: _converted(_FROM_COLUMN, field, values[f"k.{column}"])
        for column, field in _STORED.items()
    }
    return Key(
        id=values["k.id"],
        org=values["t.org"],
        owner=values["u.name"],
        owner_id=values["k.owner_id"],
        prefix=values["k.prefix"],
        created_at=moment(values["k.created_ms"]),
        revoked_at=moment_or_none(values["k.revoked_ms"]),
        rotation=_schedule(values) if values["r.target"] else None,
        **fields,
    )


def _schedule(values: dict[str, Any]) -> Schedule:
    return Schedule(
        every=duration_text(values["r.every_ms"]),
        grace_period=duration_text(values["r.grace_ms"]),
        target=values["r.target"],
        delivered_at=moment_or_none(values["r.delivered_ms"]),
    )


def _converted(table: dict[Kind, Callable[[Any], object]], field: Input, value: object) -> Any:
    convert = table.get(field.kind)
    return convert(value) if convert and value is not None else value
