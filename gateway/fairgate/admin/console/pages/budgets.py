"""Budgets with their burn, and setting, raising and deleting them."""

from datetime import UTC, timedelta
from time import time
from typing import get_args

from sanic import HTTPResponse

from fairgate.admin.console.context import PageContext
from fairgate.admin.console.figures import KINDS, MEASURES, UNITS, amount, burn_of, minute
from fairgate.admin.console.forms import Field, Form, options
from fairgate.admin.console.pages.choices import model_offers, require
from fairgate.admin.console.routing import page
from fairgate.admin.console.spending import key_label, key_labels
from fairgate.records.budgets.definitions import BudgetView, Unit
from fairgate.tenancy.access import EVERYWHERE, Scope
from fairgate.wire.errors import ApiError

_LIST = "/ui/budgets"
_IDENTITY = ("kind", "name", "model", "unit")
_UNITS = {unit: MEASURES[unit] for unit in get_args(Unit)}
_PERIODS = {"month": "Month", "week": "Week, from Monday", "day": "Day"}
_NAME_HINT = "A project is written team/project. A key goes by its id, which is on its page."


@page("GET /ui/budgets")
async def list_budgets(visit: PageContext) -> HTTPResponse:
    listing = await visit.ask("GET /budgets", kind=visit.query.text("kind"), **visit.window)
    return visit.render(
        "budgets.html",
        listing=listing,
        burns=[burn_of(budget, time()) for budget in listing.budgets],
        labels=await key_labels(visit, listing.budgets),
        settable=_settable(visit),
    )


@page("GET /ui/budgets/set")
async def set_form(visit: PageContext) -> HTTPResponse:
    require(visit, "WRITE_BUDGETS")
    kinds = _settable(visit)
    models = options((model.name for model in await model_offers(visit)), "All models")
    fields = [
        Field("kind", "Applies to", "select", "", kinds, "team" if "team" in kinds else "project"),
        Field("name", "Name", hint=_NAME_HINT, required=True),
        Field(
            "max_cost", "Limit", "number", "Requests are refused past it.", required=True, half=True
        ),
        Field("soft_limit", "Soft limit", "number", "Passing it raises an alert.", half=True),
        Field("unit", "Unit", "select", choices=_UNITS, half=True),
        Field("period", "Starts afresh each", "select", choices=_PERIODS, half=True),
        Field("model", "Model", "select", choices=models),
    ]
    lead = (
        "It counts what the period has already used, and replaces a budget for the same name,"
        " model and unit."
    )
    return visit.show(Form("Set a budget", lead, "Set budget", _LIST, fields))


@page("POST /ui/budgets/set")
async def set_budget(visit: PageContext) -> HTTPResponse:
    given = visit.form.texts(*_IDENTITY, "period", "max_cost", "soft_limit")
    budget = await visit.ask("PUT /budgets", **given)
    limit = amount(budget.max_cost, budget.unit)
    return visit.done(_LIST, f"The budget of {budget.label} is {limit} a {budget.period}.")


@page("GET /ui/budgets/raise")
async def raise_form(visit: PageContext) -> HTTPResponse:
    budget = await _chosen(visit)
    last_day = (budget.resets_at - timedelta(seconds=1)).astimezone(UTC).date().isoformat()
    fields = [
        Field(
            "amount",
            "Extra amount",
            "number",
            f"In {UNITS[budget.unit]}.",
            required=True,
            half=True,
        ),
        Field(
            "expires_at", "Last day", "date", "In UTC.", default=last_day, required=True, half=True
        ),
    ]
    lead = "The limit falls back by itself afterwards. This replaces any earlier raise."
    facts = await _facts(visit, budget)
    return visit.show(
        Form("Raise a budget for a while", lead, "Raise budget", _LIST, fields, facts)
    )


@page("POST /ui/budgets/raise")
async def raise_budget(visit: PageContext) -> HTTPResponse:
    more = {"amount": visit.form.text("amount"), "expires_at": visit.form.end_of("expires_at")}
    budget = await visit.ask("POST /budgets/increase", **visit.query.texts(*_IDENTITY), **more)
    limit, until = amount(budget.limit, budget.unit), minute(budget.increase_expires_at)
    return visit.done(_LIST, f"The budget of {budget.label} is {limit} until {until}.")


@page("GET /ui/budgets/delete")
async def delete_form(visit: PageContext) -> HTTPResponse:
    facts = await _facts(visit, await _chosen(visit))
    lead = "Nothing but other budgets will then limit this spend. Its history stays."
    return visit.show(Form("Delete this budget?", lead, "Delete budget", _LIST, (), facts, True))


@page("POST /ui/budgets/delete")
async def delete_budget(visit: PageContext) -> HTTPResponse:
    budget = await visit.ask("DELETE /budgets", **visit.query.texts(*_IDENTITY))
    return visit.done(_LIST, f"The budget of {budget.label} is deleted.")


def _settable(visit: PageContext) -> dict[str, str]:
    """A budget is set from the level above it."""
    kinds = {"project", "key"} if visit.may("WRITE_BUDGETS") else set()
    if any(visit.may("WRITE_BUDGETS", Scope(role.org)) for role in visit.me.roles):
        kinds.add("team")
    if visit.may("WRITE_BUDGETS", EVERYWHERE):
        kinds |= {"org", "tag"}
    return {kind: label for kind, label in KINDS.items() if kind in kinds}


async def _chosen(visit: PageContext) -> BudgetView:
    require(visit, "WRITE_BUDGETS")
    wanted = visit.query.texts(*_IDENTITY)
    found: list[BudgetView] = (
        await visit.ask("GET /budgets", **visit.query.texts("kind", "name"))
    ).budgets
    for budget in found:
        if budget.identity == tuple(wanted.values()):
            return budget
    raise ApiError(404, "budget_not_found", "There is no such budget among those that you may see.")


async def _facts(visit: PageContext, budget: BudgetView) -> dict[str, str]:
    name = await key_label(visit, budget.name) if budget.kind == "key" else budget.name
    return {
        KINDS[budget.kind]: name,
        "Model": budget.model,
        "Limit": f"{amount(budget.max_cost, budget.unit)} a {budget.period}",
        "Spent": amount(budget.spent, budget.unit),
    }
