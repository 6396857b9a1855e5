"""How fast a budget is being spent, and where that leads. No I/O."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fairgate.budgets.definitions import BudgetView
from fairgate.budgets.meter import period_around

# Of the period. Before that, one busy hour would foretell a ruinous month.
MIN_ELAPSED = 0.05


@dataclass(frozen=True)
class Burn:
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
    """Assumes that the period goes on at its average rate so far."""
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
