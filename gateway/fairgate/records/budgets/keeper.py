"""Keeps the book in step with the store, and raises its alerts.

A meter counts this process's requests as they end. A refresh reads the period's total from the
daily roll-ups, which adds what came before the meter or from elsewhere. The two overlap, so the
meter keeps the larger: no request is ever counted twice.

Budgets in the store.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from time import monotonic, time

from msgspec.structs import asdict, replace

from fairgate.infra.config.schema import Config
from fairgate.infra.store import Database, Session, StoreError, storable
from fairgate.infra.store.database import Row
from fairgate.records.accounting.ledger import Ledger
from fairgate.records.accounting.rollups import Totals, scope_totals
from fairgate.records.alerts.outbox import Alert
from fairgate.records.audit.changes import change
from fairgate.records.budgets.book import BudgetBook, Meter, period_around
from fairgate.records.budgets.definitions import Budget, BudgetView, Increase, Kind, NewBudget, Unit
from fairgate.wire.errors import ApiError, invalid, quoted

MAX_BUDGETS = 50_000

_COLUMNS = "kind, name, model, unit, period, max_cost, soft_limit, increase, increase_end_ms"
_OF_SCOPE = "kind = $1 AND name = $2 AND model = $3"


async def load_budgets(db: Database, known: Mapping[Row, Budget]) -> dict[Row, Budget]:
    """Decoding is slow, so a row that is `known` keeps the budget that it had."""
    rows = await db.fetch(f"SELECT {_COLUMNS} FROM budgets")
    return {row: known.get(row) or _budget(row) for row in rows}


async def put_budget(db: Database, actor: str, new: NewBudget) -> Budget:
    """Replaces the one in the same unit, and keeps its increase."""
    new.check()
    target = _target(new.kind, new.name, new.model)
    async with change(db, actor=actor, action="budget.set", target=target) as made:
        found = await _find(made.session, new.kind, new.name, new.model, new.unit)
        if found:
            made.before, budget = found[0], replace(found[0], **asdict(new))
        elif (await made.session.fetch("SELECT COUNT(*) FROM budgets"))[0][0] < MAX_BUDGETS:
            budget = Budget(**asdict(new))
        else:
            raise ApiError(400, "too_many_budgets", f"There are {MAX_BUDGETS} budgets already.")
        made.after = await _save(made.session, budget)
    return budget


async def increase_budget(db: Database, actor: str, wish: Increase) -> Budget:
    """Replaces any earlier increase."""
    wish.check()
    target = _target(wish.kind, wish.name, wish.model)
    async with change(db, actor=actor, action="budget.increased", target=target) as made:
        made.before = old = await _the_one(
            made.session, wish.kind, wish.name, wish.model, wish.unit
        )
        budget = replace(old, increase=wish.amount, increase_expires_at=wish.expires_at)
        made.after = await _save(made.session, budget)
    return budget


async def delete_budget(
    db: Database, actor: str, kind: str, name: str, model: str, unit: str | None
) -> Budget:
    target = _target(kind, name, model)
    async with change(db, actor=actor, action="budget.deleted", target=target) as made:
        made.before = budget = await _the_one(made.session, kind, name, model, unit)
        await made.session.execute(
            f"DELETE FROM budgets WHERE {_OF_SCOPE} AND unit = $4", *budget.identity
        )
    return budget


def _target(kind: str, name: str, model: str) -> str:
    return f"budget {kind} {name} {model}".strip()


async def _find(
    session: Session, kind: str, name: str, model: str, unit: str | None
) -> list[Budget]:
    if not storable(kind + name + model):
        return []
    rows = await session.fetch(
        f"SELECT {_COLUMNS} FROM budgets WHERE {_OF_SCOPE}", kind, name, model
    )
    return [budget for budget in map(_budget, rows) if unit in (None, budget.unit)]


async def _the_one(session: Session, kind: str, name: str, model: str, unit: str | None) -> Budget:
    found = await _find(session, kind, name, model, unit)
    if not found:
        raise ApiError(404, "budget_not_found", f"There is no such budget on {quoted(name)}.")
    if len(found) > 1:
        raise invalid("unit", f"{quoted(name)} has budgets in several units. Name one in 'unit'.")
    return found[0]


async def _save(session: Session, budget: Budget) -> Budget:
    amounts = (budget.max_cost, budget.soft_limit, budget.increase)
    ends = budget.increase_expires_at
    await session.execute(f"DELETE FROM budgets WHERE {_OF_SCOPE} AND unit = $4", *budget.identity)
    await session.execute(
        f"INSERT INTO budgets ({_COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
        *budget.identity,
        budget.period,
        *(None if amount is None else f"{amount:f}" for amount in amounts),
        None if ends is None else round(ends.timestamp() * 1000),
    )
    return budget


def _budget(row: Row) -> Budget:
    kind, name, model, unit, period, max_cost, soft_limit, increase, ends = row
    return Budget(
        kind=kind,
        name=name,
        model=model,
        unit=unit,
        period=period,
        max_cost=Decimal(max_cost),
        soft_limit=None if soft_limit is None else Decimal(soft_limit),
        increase=None if increase is None else Decimal(increase),
        increase_expires_at=None if ends is None else datetime.fromtimestamp(ends / 1000, UTC),
    )


REFRESH_TIMEOUT = 30.0
STALE_AFTER_REFRESHES = 3

log = logging.getLogger("fairgate")


class BudgetKeeper:
    def __init__(
        self,
        db: Database,
        ledger: Ledger,
        config: Callable[[], Config],
        raise_alert: Callable[[Alert], Awaitable[bool]],
    ) -> None:
        self.book = BudgetBook()
        # With replicas: tells them of an edit, and brings meters up to date with them.
        self.on_edit: Callable[[], None] | None = None
        self.read_shared: Callable[[Sequence[Meter]], Awaitable[None]] | None = None
        self._db = db
        self._ledger = ledger
        self._config = config
        self._raise_alert = raise_alert
        self._rows: dict[Row, Budget] = {}
        self._refreshing = asyncio.Lock()
        self._refreshed_at = monotonic()
        self._wanted = asyncio.Event()

    @property
    def blind(self) -> bool:
        """Whether requests must be refused because budgets cannot be read."""
        store = self._config().store
        age = monotonic() - self._refreshed_at
        return store.fail_closed and age > STALE_AFTER_REFRESHES * store.budget_refresh

    def attend(self) -> None:
        """Asks for a refresh, and for alerts that are due, ahead of their time."""
        self._wanted.set()

    def charge(self, meter: Meter, amount: int) -> None:
        if meter.spend(amount, time()):
            self.attend()

    async def run(self) -> None:
        """Until it is cancelled."""
        failing = False
        while True:
            interval = self._config().store.budget_refresh
            with suppress(TimeoutError):
                async with asyncio.timeout(min(interval, 1) if failing else interval):
                    await self._wanted.wait()
            self._wanted.clear()
            try:
                await self.refresh()
                await self._alert()
            except StoreError as error:
                if not failing:
                    log.warning("budgets cannot be refreshed: %s", error)
                failing = True
                await asyncio.sleep(min(interval, 0.1))
            else:
                failing = False

    async def refresh(self) -> None:
        try:
            async with asyncio.timeout(REFRESH_TIMEOUT), self._refreshing:
                budgets = await load_budgets(self._db, self._rows)
                if budgets != self._rows:
                    self._rows = budgets
                    self.book.define(budgets.values(), time())
                self.book.cap_keys(_daily_caps(self._config()))
                if budgets or self.book.daily_caps:
                    await self._ledger.flush()
                    await self._count()
        except TimeoutError:
            raise StoreError(f"budgets were not read within {REFRESH_TIMEOUT:g} s") from None
        self._refreshed_at = monotonic()

    async def views(self) -> list[BudgetView]:
        await self.refresh()
        return await self._views([self.book.meters[each] for each in sorted(self.book.meters)])

    async def put(self, actor: str, new: NewBudget) -> BudgetView:
        return await self._edit(put_budget(self._db, actor, new))

    async def increase(self, actor: str, wish: Increase) -> BudgetView:
        return await self._edit(increase_budget(self._db, actor, wish))

    async def delete(
        self, actor: str, kind: str, name: str, model: str, unit: str | None
    ) -> BudgetView:
        return await self._edit(delete_budget(self._db, actor, kind, name, model, unit))

    async def _edit(self, writing: Awaitable[Budget]) -> BudgetView:
        try:
            budget = await writing
        finally:  # one that failed may have committed all the same
            if self.on_edit:
                self.on_edit()
        before = self.book.meters.get(budget.identity)
        self.attend()  # a soft limit may be passed already, or the caller may leave
        await self.refresh()
        meter = self.book.meters.get(budget.identity) or before or Meter(budget, time())
        return (await self._views([meter]))[0]

    async def _views(self, meters: list[Meter]) -> list[BudgetView]:
        if self.read_shared:
            await self.read_shared(meters)
        now = time()
        return [meter.view(now) for meter in meters]

    async def _count(self) -> None:
        now = time()
        groups: dict[tuple[Kind, float], list[Meter]] = defaultdict(list)
        for meter in self.book.meters.values():
            meter.follow(now)
            groups[meter.budget.kind, meter.starts].append(meter)
        for (kind, starts), meters in groups.items():
            totals = await self._totals(kind, starts, {meter.budget.name for meter in meters})
            for meter in meters:
                _catch_up(meter, starts, totals[meter.budget.name])
        if self.book.daily_caps:
            today, _ = period_around(now, "day")
            for key, by_model in (await self._totals("key", today, None)).items():
                for meter in self.book.daily(key, now):
                    meter.follow(now)
                    _catch_up(meter, today, by_model)

    async def _totals(
        self, kind: Kind, since: float, names: set[str] | None
    ) -> dict[str, dict[str, Totals]]:
        by_name: dict[str, dict[str, Totals]] = defaultdict(dict)
        found = await scope_totals(self._db, kind, int(since) * 1000, names)
        for (name, model), totals in found.items():
            by_name[name][model] = totals
        return by_name

    async def _alert(self) -> None:
        for meter in [meter for meter in self.book.meters.values() if meter.owes_alert]:
            starts = meter.starts
            await self._raise_alert(_soft_limit_alert(meter))
            meter.alerted = meter.starts == starts


def _daily_caps(config: Config) -> dict[Unit, Decimal]:
    caps: dict[Unit, Decimal] = {
        "usd": config.budget_usd_daily,
        "tokens": Decimal(config.budget_tokens_daily),
    }
    return {unit: cap for unit, cap in caps.items() if cap}


def _catch_up(meter: Meter, starts: float, by_model: dict[str, Totals]) -> None:
    budget, stored = meter.budget, 0
    for model, totals in by_model.items():
        if budget.model in ("", model):
            cost = totals.usd if budget.unit == "usd" else totals.gpu_hours
            stored += meter.amount(totals.prompt_tokens + totals.completion_tokens, cost)
    if meter.starts == starts:  # the period may have ended while the store was read
        meter.spent = max(meter.spent, stored)


def _soft_limit_alert(meter: Meter) -> Alert:
    view = meter.view(time())
    since = datetime.fromtimestamp(meter.starts, UTC)
    subject = (
        f"{view.label} has spent {view.spent:f} of {view.limit:f} {view.unit} this {view.period}"
    )
    key = " ".join(["budget", *view.identity, view.period, since.date().isoformat()])
    return Alert(key, "budget_soft_limit", subject, asdict(view) | {"period_start": since})
