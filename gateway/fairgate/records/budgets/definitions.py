"""What a budget is, as administrators write it and read it."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fairgate.wire.errors import invalid

Kind = Literal["org", "team", "project", "key", "tag"]
Unit = Literal["gpu_hours", "usd", "tokens"]
Period = Literal["day", "week", "month"]
Identity = tuple[Kind, str, str, Unit]  # kind, name, model, unit

MAX_AMOUNT = 10**15
MAX_EXPONENT = 64
MAX_INCREASE_DAYS = 366


class NewBudget(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: Kind
    name: str
    model: str = ""  # empty for all models
    unit: Unit = "gpu_hours"
    period: Period = "month"
    max_cost: Decimal
    soft_limit: Decimal | None = None

    @property
    def identity(self) -> Identity:
        return self.kind, self.name, self.model, self.unit

    @property
    def label(self) -> str:
        return f"{self.kind} '{self.name}'" + (f" for model '{self.model}'" if self.model else "")

    def check(self) -> None:
        _check_amount("max_cost", self.max_cost)
        if self.soft_limit is not None:
            _check_amount("soft_limit", self.soft_limit)
            if self.soft_limit > self.max_cost:
                raise invalid("soft_limit", "'soft_limit' cannot be above 'max_cost'.")


class Increase(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: Kind
    name: str
    model: str = ""
    unit: Unit | None = None  # needed only where a scope has budgets in several units
    amount: Decimal
    expires_at: Annotated[datetime, Meta(tz=True)]

    def check(self) -> None:
        _check_amount("amount", self.amount)
        now = datetime.now(UTC)
        if not now < self.expires_at <= now + timedelta(days=MAX_INCREASE_DAYS):
            raise invalid("expires_at", "'expires_at' must be in the future, and within a year.")


class Budget(NewBudget, frozen=True, kw_only=True):
    increase: Decimal | None = None
    increase_expires_at: datetime | None = None


class BudgetView(Budget, frozen=True, kw_only=True):
    limit: Decimal  # with the increase, while that lasts
    spent: Decimal
    held: Decimal  # by requests in flight
    remaining: Decimal
    resets_at: datetime


def _check_amount(name: str, amount: Decimal) -> None:
    in_range = amount.is_finite() and 0 <= amount <= MAX_AMOUNT and round(amount, 12) == amount
    # Amounts are stored with every digit, and 0e-999999999 has a gigabyte of them.
    if not in_range or abs(int(amount.as_tuple().exponent)) > MAX_EXPONENT:
        raise invalid(name, f"'{name}' must be from 0 to 10^15, with at most 12 decimals.")
