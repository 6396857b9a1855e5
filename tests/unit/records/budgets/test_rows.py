from decimal import Decimal

from fairgate.records.budgets.rows import load_budgets, put_budget
from fairgate.wire.admin.budgets import NewBudget


async def test_only_rows_that_have_changed_are_decoded_again(db):
    async def load_after(name, amount, known):
        await put_budget(db, "test", NewBudget(kind="tag", name=name, max_cost=Decimal(amount)))
        rows = await load_budgets(db, known)
        return rows, {budget.name: budget for budget in rows.values()}

    rows, _ = await load_after("kept", 1, {})
    rows, before = await load_after("edited", 2, rows)
    _, after = await load_after("edited", 3, rows)
    assert (after["kept"] is before["kept"], after["edited"].max_cost) == (True, 3)
