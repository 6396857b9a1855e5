"""Who may see and set which budgets. Their amounts and periods are the keeper's concern."""

from msgspec import Struct

from fairgate.admin.calls import AdminCall, Backend, Page
from fairgate.admin.router import AdminRouter
from fairgate.infra.store import Database
from fairgate.records.budgets.definitions import BudgetView, Increase, Kind, NewBudget, Unit
from fairgate.tenancy.access import EVERYWHERE, Permission, Scope
from fairgate.tenancy.rows import missing
from fairgate.tenancy.scopes import locate


class BudgetChoice(Struct, frozen=True):
    kind: Kind
    name: str
    model: str = ""
    unit: Unit | None = None


class BudgetQuery(Page, frozen=True, kw_only=True):
    kind: Kind | None = None
    name: str | None = None


class BudgetPage(Struct):
    budgets: list[BudgetView]
    next: str | None


def add_budget_routes(desk: AdminRouter, backend: Backend) -> None:
    db = backend.db

    @desk.route("GET /admin/budgets", Permission.READ_BUDGETS, scoped=True)
    async def list_budgets(call: AdminCall, query: BudgetQuery) -> BudgetPage:
        """Lists budgets, with what is spent and the limit that is in effect."""
        views = await backend.budgets.views()
        wanted = [b for b in views if query.kind in (None, b.kind) and query.name in (None, b.name)]
        visible = await _visible(db, call, wanted)
        return BudgetPage(*query.pick(visible, lambda budget: " ".join(budget.identity)))

    @desk.route("PUT /admin/budgets", Permission.WRITE_BUDGETS, scoped=True)
    async def set_budget(call: AdminCall, body: NewBudget) -> BudgetView:
        """Sets a budget."""
        await _require_setter(db, call, body.kind, body.name)
        if body.model and all(model.name != body.model for model in backend.config().model):
            raise missing("model", body.model, "model")
        return await backend.budgets.put(call.actor, body)

    @desk.route("POST /admin/budgets/increase", Permission.WRITE_BUDGETS, scoped=True)
    async def increase_budget(call: AdminCall, body: Increase) -> BudgetView:
        """Raises a budget's limit for a while."""
        await _require_setter(db, call, body.kind, body.name)
        return await backend.budgets.increase(call.actor, body)

    @desk.route("DELETE /admin/budgets", Permission.WRITE_BUDGETS, scoped=True)
    async def delete_budget(call: AdminCall, query: BudgetChoice) -> BudgetView:
        """Removes a budget."""
        kind, name = query.kind, query.name
        await _require_setter(db, call, kind, name)
        return await backend.budgets.delete(call.actor, kind, name, query.model, query.unit)


async def _require_setter(db: Database, call: AdminCall, kind: Kind, name: str) -> None:
    """A budget is set from the level above it, so that nobody lifts their own."""
    scope = (await locate(db, kind, [name])).get(name)
    if scope is None:
        call.require(EVERYWHERE)
        raise missing(kind, name, "name")
    call.concerns(scope)
    call.require({"org": EVERYWHERE, "team": Scope(scope.org)}.get(kind, scope))


async def _visible(db: Database, call: AdminCall, budgets: list[BudgetView]) -> list[BudgetView]:
    if call.reach is None:
        return budgets
    scopes = {
        kind: await locate(db, kind, [budget.name for budget in budgets if budget.kind == kind])
        for kind in {budget.kind for budget in budgets}
    }
    return [b for b in budgets if call.may(scopes[b.kind].get(b.name, EVERYWHERE))]
