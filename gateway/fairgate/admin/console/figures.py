"""Writes amounts, times and names for the pages, and forecasts a budget's spend. No I/O."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from fairgate.records.budgets.book import period_around
from fairgate.records.budgets.definitions import BudgetView
from fairgate.tenancy.key_records import Key

Number = Decimal | float | int

# As a heading, and inside a sentence.
MEASURES = {
    "gpu_hours": "GPU-hours",
    "usd": "US dollars",
    "tokens": "Tokens",
    "requests": "Requests",
}
UNITS = MEASURES | {"tokens": "tokens", "requests": "requests"}
KINDS = {"org": "Organisation", "team": "Team", "project": "Project", "key": "Key", "tag": "Tag"}
ROLES = {
    "member": "Member",
    "viewer": "Viewer",
    "team_admin": "Team admin",
    "org_admin": "Organisation admin",
    "proxy_viewer": "Gateway viewer",
    "proxy_admin": "Gateway admin",
}


def number(value: Number) -> str:
    """Writes three significant digits at least, so that a small cost never reads as zero."""
    size = abs(float(value))
    if not value or size >= 100 or value == int(value):
        return f"{value:,.0f}"
    decimals = min(12, 2 - math.floor(math.log10(size)))
    return f"{value:.{decimals}f}".rstrip("0").rstrip(".")


def short(value: Number) -> str:
    for size, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "k")):
        if value >= max(size, 10_000):
            return number(float(value) / size) + suffix
    return number(value)


def figure(value: Number, unit: str) -> str:
    """Writes an amount without its unit's name, for a place that already says it."""
    if unit == "usd":
        return f"${value:,.2f}" if not value or value >= 0.01 else f"${number(value)}"
    return number(value) if unit == "gpu_hours" else short(round(value))


def amount(value: Number, unit: str) -> str:
    return figure(value, unit) + ("" if unit == "usd" else f" {UNITS[unit]}")


def day(moment: date) -> str:
    year = "" if moment.year == datetime.now(UTC).year else f" {moment.year}"
    return f"{moment.day} {moment:%b}{year}"


def minute(moment: datetime) -> str:
    return f"{day(moment)}, {moment:%H:%M} UTC"


def key_title(key: Key) -> str:
    if not key.has_secret:
        return f"Access tokens of {key.owner}"
    return key.name or f"Unnamed key {key.prefix}…"


def percent(part: Number, whole: Number) -> str:
    """Writes a proportion as a length in SVG."""
    return f"{min(100.0, max(0.0, 100 * float(part) / float(whole))) if whole else 0:.3f}%"


# Of the period. Before that, one busy hour would foretell a ruinous month.
MIN_ELAPSED = 0.05


@dataclass(frozen=True)
class Burn:
    """How fast a budget is being spent, and where that leads."""

    budget: BudgetView
    rate: float | None  # for each `step`; None while it is too early to say
    step: str
    forecast: float | None  # by the period's end
    runs_out: datetime | None  # None if it lasts

    @property
    def used(self) -> float:
        return float(self.budget.spent / self.budget.limit) if self.budget.limit else 1.0

    @property
    def state(self) -> str:
        budget = self.budget
        if budget.spent >= budget.limit:
            return "spent"
        if self.runs_out:
            return "short"
        past_soft = budget.soft_limit is not None and budget.spent > budget.soft_limit
        return "soft" if past_soft else "fine"


def burn_of(budget: BudgetView, now: float) -> Burn:
    """Forecasts a budget, assuming that the period goes on at its average rate so far."""
    start, end = period_around(now, budget.period)
    step, seconds = ("hour", 3600) if budget.period == "day" else ("day", 86_400)
    if now - start < (end - start) * MIN_ELAPSED:
        return Burn(budget, None, step, None, None)
    rate = float(budget.spent) / (now - start)
    runs_out = _reaching(budget, float(budget.limit), rate, now)
    ends = budget.increase_expires_at if budget.limit > budget.max_cost else None
    # A raise that lapses first leaves the lower limit. One through the last day does not.
    if ends and ends < (runs_out or budget.resets_at - timedelta(minutes=1)):
        lower = _reaching(budget, float(budget.max_cost), rate, now)
        runs_out = lower and max(lower, ends)
    return Burn(budget, rate * seconds, step, rate * (end - start), runs_out)


def _reaching(budget: BudgetView, limit: float, rate: float, now: float) -> datetime | None:
    left = limit - float(budget.spent)
    if left >= rate * (budget.resets_at.timestamp() - now) or not rate:
        return None
    return datetime.fromtimestamp(now, UTC) + timedelta(seconds=max(0.0, left / rate))
