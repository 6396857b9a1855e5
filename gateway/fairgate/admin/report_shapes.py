"""The JSON that `accounting` renders by itself, described for the OpenAPI document."""

from datetime import datetime
from decimal import Decimal

from msgspec import UNSET, Struct, UnsetType


class SpendRow(Struct, kw_only=True, forbid_unknown_fields=True):
    """Has a field for each group that was asked for."""

    org: str | UnsetType = UNSET
    team: str | UnsetType = UNSET
    project: str | UnsetType = UNSET
    key: str | UnsetType = UNSET
    model: str | UnsetType = UNSET
    pool: str | UnsetType = UNSET
    tag: str | UnsetType = UNSET
    user: str | UnsetType = UNSET
    day: str | UnsetType = UNSET
    borrowed: bool | UnsetType = UNSET
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    gpu_hours: Decimal
    usd: Decimal
    estimated: int


class Spend(Struct, forbid_unknown_fields=True, rename={"start": "from", "end": "to"}):
    rows: list[SpendRow]
    start: datetime
    end: datetime


class StatementRow(Struct, forbid_unknown_fields=True):
    org: str
    share: Decimal
    entitled: Decimal
    own: Decimal
    borrowed: Decimal
    gpu_hours: Decimal
    recorded: Decimal


class Statement(Struct, forbid_unknown_fields=True):
    month: str
    pool: str | None
    allocated: Decimal
    recorded: Decimal
    idle: Decimal
    scaled: bool
    rows: list[StatementRow]
    notes: list[str]
