"""Reads and changes the budgets in the store. Each change is audited."""

from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec
from msgspec.structs import asdict, replace

from fairgate.infra.store import Database, Session, storable
from fairgate.infra.store.database import Row
from fairgate.records.audit.changes import change
from fairgate.records.budgets import entitlements
from fairgate.records.budgets.definitions import Budget
from fairgate.wire.admin.budgets import Increase, NewBudget
from fairgate.wire.errors import ApiError, invalid, quoted

MAX_BUDGETS = 50_000

_COLUMNS = "kind, name, model, unit, period, max_cost, soft_limit, increase, increase_end_ms"
_SELECT = (
    f"SELECT {_COLUMNS}, orgs, teams FROM budgets"
    " LEFT JOIN tag_entitlements ON kind = 'tag' AND tag = name"
)
_OF_SCOPE = "kind = $1 AND name = $2 AND model = $3"


async def load_budgets(db: Database, known: Mapping[Row, Budget]) -> dict[Row, Budget]:
    """Reads every budget. Decoding is slow, so a `known` row keeps the budget that it had."""
    rows = await db.fetch(_SELECT)
    if any(row[0] == "tag" and row[-1] is None for row in rows):  # stored by an earlier release
        await entitlements.entitle_present_users(db)
        rows = await db.fetch(_SELECT)
    return {row: known.get(row) or _budget(row) for row in rows}


async def put_budget(db: Database, actor: str, new: NewBudget) -> Budget:
    """Creates a budget, or replaces the one in the same unit and keeps its increase."""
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
        if new.kind == "tag":
            entitled = await entitlements.choose_entitled(made.session, new)
            await entitlements.save_entitled(made.session, new.name, entitled)
            budget = replace(budget, **asdict(entitled))
        made.after = await _save(made.session, budget)
    return budget


async def increase_budget(db: Database, actor: str, increase: Increase) -> Budget:
    """Gives a budget a temporary increase, which replaces any earlier one."""
    increase.check()
    target = _target(increase.kind, increase.name, increase.model)
    async with change(db, actor=actor, action="budget.increased", target=target) as made:
        made.before = old = await _find_one(
            made.session, increase.kind, increase.name, increase.model, increase.unit
        )
        budget = replace(old, increase=increase.amount, increase_expires_at=increase.expires_at)
        made.after = await _save(made.session, budget)
    return budget


async def delete_budget(
    db: Database, actor: str, kind: str, name: str, model: str, unit: str | None
) -> Budget:
    target = _target(kind, name, model)
    async with change(db, actor=actor, action="budget.deleted", target=target) as made:
        made.before = budget = await _find_one(made.session, kind, name, model, unit)
        await made.session.execute(
            f"DELETE FROM budgets WHERE {_OF_SCOPE} AND unit = $4", *budget.identity
        )
        if kind == "tag":
            await entitlements.drop_unused_list(made.session, name)
    return budget


def _target(kind: str, name: str, model: str) -> str:
    return f"budget {kind} {name} {model}".strip()


async def _find(
    session: Session, kind: str, name: str, model: str, unit: str | None
) -> list[Budget]:
    if not storable(kind + name + model):
        return []
    rows = await session.fetch(f"{_SELECT} WHERE {_OF_SCOPE}", kind, name, model)
    return [budget for budget in map(_budget, rows) if unit in (None, budget.unit)]


async def _find_one(session: Session, kind: str, name: str, model: str, unit: str | None) -> Budget:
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
    fields = dict(zip(_COLUMNS.split(", "), row[:-2], strict=True))
    if row[-1] is not None:
        fields |= asdict(entitlements.decode(*row[-2:]))
    if (ends := fields.pop("increase_end_ms")) is not None:
        fields["increase_expires_at"] = datetime.fromtimestamp(ends / 1000, UTC)
    return msgspec.convert(fields, Budget)
