"""A key as listings and changes show it."""

from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct, structs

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
    unpack,
)
from fairgate.wire.errors import ApiError

SELECT_KEYS = (
    "SELECT k.id, t.org, k.team, k.project, u.name, k.owner_id, k.name, k.prefix, k.class,"
    " k.rpm, k.tpm, k.max_inflight, k.policy, k.tags, k.guardrails, k.created_ms, k.expires_ms,"
    " k.revoked_ms, r.target, r.every_ms, r.grace_ms, r.delivered_ms"
    " FROM api_keys k JOIN teams t ON t.name = k.team LEFT JOIN users u ON u.id = k.owner_id"
    " LEFT JOIN key_schedules r ON r.key_id = k.id"
)


class Schedule(Struct, frozen=True):
    """`delivered_at` is null while the target is waiting for a secret."""

    every: str
    grace_period: str
    target: str
    delivered_at: datetime | None


class Key(Struct, frozen=True, rename={"class_": "class"}):
    """`prefix` is the start of the secret: enough for its holder to recognise it."""

    id: str
    org: str
    team: str
    project: str | None
    owner: str | None
    owner_id: str | None
    name: str
    prefix: str
    class_: str
    rpm: int
    tpm: int
    max_inflight: int
    policy: str | None
    tags: tuple[str, ...]
    guardrails: tuple[str, ...]
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    rotation: Schedule | None

    @property
    def scope(self) -> Scope:
        return Scope(self.org, self.team, self.owner_id)

    @property
    def has_secret(self) -> bool:
        """Otherwise it stands for its owner's access tokens."""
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
        """A change names people by id only, and a label often names one."""
        return structs.replace(self, owner=None, name=self.name and WITHHELD)


async def find_key(source: Source, key_id: str) -> Key | None:
    row = await find_row(source, f"{SELECT_KEYS} WHERE k.id = $1", key_id)
    return key_of(row) if row else None


async def get_key(source: Source, key_id: str) -> Key:
    key = await find_key(source, key_id)
    if key is None:
        raise missing("key", key_id)
    return key


async def active_key(source: Source, key_id: str) -> Key:
    """One whose secret can be replaced."""
    key = await get_key(source, key_id)
    if not key.has_secret:
        raise ApiError(409, "key_has_no_secret", "This key stands for a person's access tokens.")
    key.check_in_force()
    return key


def key_of(row: Row) -> Key:
    *plain, tags, guardrails, created, expires, revoked, target, every, grace, delivered = row
    times = (moment(created), moment_or_none(expires), moment_or_none(revoked))
    schedule = target and Schedule(
        duration_text(every), duration_text(grace), target, moment_or_none(delivered)
    )
    values: Row = (*plain, unpack(tags), unpack(guardrails), *times, schedule)
    return Key(*values)
