"""Every budget's meter, and which ones a request falls under."""

from collections.abc import Iterable, Mapping
from decimal import Decimal

from fairgate.budgets.definitions import Budget, Identity, Kind, Unit
from fairgate.budgets.meter import Meter

Scope = tuple[Kind, str]


def _daily_budget(key: str, unit: Unit, cap: Decimal) -> Budget:
    return Budget(kind="key", name=key, unit=unit, period="day", max_cost=cap)


class Book:
    def __init__(self) -> None:
        self.meters: dict[Identity, Meter] = {}
        self.edition = 0  # what `over` has said holds until this changes
        self._by_scope: dict[Scope, list[Meter]] = {}
        # The configuration's daily caps on every key. A key gets its meters when it is first seen.
        self.daily_caps: Mapping[Unit, Decimal] = {}
        self._daily: dict[str, list[Meter]] = {}

    def define(self, budgets: Iterable[Budget], now: float) -> None:
        """These are now the budgets. One that stays keeps its count and its holds."""
        known, self.meters, self._by_scope = self.meters, {}, {}
        self.edition += 1
        for budget in budgets:
            meter = known.get(budget.identity)
            if meter is None or meter.budget.period != budget.period:
                meter = Meter(budget, now)
            elif meter.budget != budget:
                meter.define(budget)
            self.meters[budget.identity] = meter
            self._by_scope.setdefault((budget.kind, budget.name), []).append(meter)

    def cap_keys(self, caps: Mapping[Unit, Decimal]) -> None:
        """A key keeps its count and its holds in each unit that stays capped."""
        if caps == self.daily_caps:
            return
        self.daily_caps = caps
        self.edition += 1
        for key, meters in self._daily.items():
            known = {meter.budget.unit: meter for meter in meters}
            meters.clear()
            for unit, cap in caps.items():
                budget = _daily_budget(key, unit, cap)
                # One that starts at time 0 moves to the present day when it is first used.
                meters.append(known.get(unit) or Meter(budget, 0, daily_cap=True))
                meters[-1].define(budget)

    def of_scope(self, scope: Scope, now: float) -> list[Meter]:
        meters = self._by_scope.get(scope, [])
        if self.daily_caps and scope[0] == "key":
            return meters + self.daily(scope[1], now)
        return meters

    def daily(self, key: str, now: float) -> list[Meter]:
        if key not in self._daily:
            self._daily[key] = [
                Meter(_daily_budget(key, unit, cap), now, daily_cap=True)
                for unit, cap in self.daily_caps.items()
            ]
        return self._daily[key]

    def over(self, scopes: Iterable[Scope], model: str, unit: str, now: float) -> list[Meter]:
        """The meters that count a request. Money in one unit is nothing to a budget in another."""
        meters = []
        for scope in scopes:
            for meter in (
                self.of_scope(scope, now) if self.daily_caps else self._by_scope.get(scope, ())
            ):
                budget = meter.budget
                if (budget.unit == unit or meter.counts_tokens) and budget.model in ("", model):
                    meters.append(meter)
        return meters
