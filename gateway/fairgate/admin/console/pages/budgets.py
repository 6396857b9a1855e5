"""Budgets with their burn, and setting, raising and deleting them."""

from datetime import UTC, timedelta
from time import time
from typing import get_args

from sanic import HTTPResponse

from fairgate.admin.console.context import PageContext
from fairgate.admin.console.figures import KINDS, MEASURES, UNITS, amount, burn_of, minute
from fairgate.admin.console.forms import Form, options
from fairgate.admin.console.pages.choices import model_offers, require
from fairgate.admin.console.routing import page, shows_form, takes_form
from fairgate.admin.console.spending import key_label, key_labels
from fairgate.records.budgets.definitions import BudgetView
from fairgate.tenancy.access import EVERYWHERE, Scope
from fairgate.wire.admin.budgets import (
    DELETE_BUDGET,
    INCREASE_BUDGET,
    LIST_BUDGETS,
    SET_BUDGET,
    Unit,
)
from fairgate.wire.errors import ApiError

_LIST = "/ui/budgets"
_IDENTITY = ("kind", "name", "model", "unit")
_UNITS = {unit: MEASURES[unit] for unit in get_args(Unit)}
_PERIODS = {"month": "Month", "week": "Week, from Monday", "day": "Day"}
_NAME_HINT = "A project is written team/project. A key goes by its id, which is on its page."


@page("GET /ui/budgets")
async def list_budgets(ctx: PageContext) -> HTTPResponse:
    listing = await ctx.call(LIST_BUDGETS, kind=ctx.query.text("kind"), **ctx.window)
    return ctx.render(
        "budgets.html",
        listing=listing,
        burns=[burn_of(budget, time()) for budget in listing.budgets],
        labels=await key_labels(ctx, listing.budgets),
        settable=_settable(ctx),
    )


@shows_form(SET_BUDGET)
async def set_form(ctx: PageContext) -> HTTPResponse:
    require(ctx, "WRITE_BUDGETS")
    kinds = _settable(ctx)
    models = options((model.name for model in await model_offers(ctx)), "All models")
    fields = ctx.fields(
        SET_BUDGET,
        omit=() if "tag" in kinds else ("orgs", "teams"),
        kind={"choices": kinds, "default": "team" if "team" in kinds else "project"},
        name={"hint": _NAME_HINT},
        max_cost={"half": True},
        soft_limit={"half": True},
        unit={"choices": _UNITS, "half": True},
        period={"label": "Starts afresh each", "choices": _PERIODS, "half": True},
        model={"kind": "select", "choices": models, "hint": ""},
    )
    lead = (
        "It counts what the period has already used, and replaces a budget for the same name,"
        " model and unit."
    )
    if "tag" in kinds:
        lead += (
            " With no organisation or team given, a tag keeps those who may charge it;"
            " at first, that is the organisation that uses it."
        )
    return ctx.show(Form("Set a budget", lead, "Set budget", _LIST, fields))


@takes_form(SET_BUDGET)
async def set_budget(ctx: PageContext) -> HTTPResponse:
    budget = await ctx.submit(SET_BUDGET)
    limit = amount(budget.max_cost, budget.unit)
    notice = f"The budget of {budget.label} is {limit} a {budget.period}."
    if budget.kind == "tag":
        notice += " Its card shows who may charge it."
    return ctx.done(_LIST, notice)


@shows_form(INCREASE_BUDGET)
async def raise_form(ctx: PageContext) -> HTTPResponse:
    budget = await _chosen(ctx)
    last_day = (budget.resets_at - timedelta(seconds=1)).astimezone(UTC).date().isoformat()
    fields = ctx.fields(
        INCREASE_BUDGET,
        omit=_IDENTITY,
        amount={"hint": f"In {UNITS[budget.unit]}.", "half": True},
        expires_at={"hint": "In UTC.", "default": last_day, "half": True},
    )
    lead = "The limit falls back by itself afterwards. This replaces any earlier raise."
    facts = await _facts(ctx, budget)
    return ctx.show(Form("Raise a budget for a while", lead, "Raise budget", _LIST, fields, facts))


@takes_form(INCREASE_BUDGET)
async def raise_budget(ctx: PageContext) -> HTTPResponse:
    budget = await ctx.submit(INCREASE_BUDGET, **ctx.query.texts(*_IDENTITY))
    limit, until = amount(budget.limit, budget.unit), minute(budget.increase_expires_at)
    return ctx.done(_LIST, f"The budget of {budget.label} is {limit} until {until}.")


@shows_form(DELETE_BUDGET)
async def delete_form(ctx: PageContext) -> HTTPResponse:
    facts = await _facts(ctx, await _chosen(ctx))
    lead = "Nothing but other budgets will then limit this spend. Its history stays."
    return ctx.show(Form("Delete this budget?", lead, "Delete budget", _LIST, (), facts, True))


@takes_form(DELETE_BUDGET)
async def delete_budget(ctx: PageContext) -> HTTPResponse:
    budget = await ctx.call(DELETE_BUDGET, **ctx.query.texts(*_IDENTITY))
    return ctx.done(_LIST, f"The budget of {budget.label} is deleted.")


def _settable(ctx: PageContext) -> dict[str, str]:
    """Returns the kinds of budget that the person may set: those below their own level."""
    kinds = {"project", "key"} if ctx.may("WRITE_BUDGETS") else set()
    if any(ctx.may("WRITE_BUDGETS", Scope(role.org)) for role in ctx.me.roles):
        kinds.add("team")
    if ctx.may("WRITE_BUDGETS", EVERYWHERE):
        kinds |= {"org", "tag"}
    return {kind: label for kind, label in KINDS.items() if kind in kinds}


async def _chosen(ctx: PageContext) -> BudgetView:
    require(ctx, "WRITE_BUDGETS")
    wanted = ctx.query.texts(*_IDENTITY)
    found: list[BudgetView] = (
        await ctx.call(LIST_BUDGETS, **ctx.query.texts("kind", "name"))
    ).budgets
    for budget in found:
        if budget.identity == tuple(wanted.values()):
            return budget
    raise ApiError(404, "budget_not_found", "There is no such budget among those that you may see.")


async def _facts(ctx: PageContext, budget: BudgetView) -> dict[str, str]:
    name = await key_label(ctx, budget.name) if budget.kind == "key" else budget.name
    return {
        KINDS[budget.kind]: name,
        "Model": budget.model,
        "Limit": f"{amount(budget.max_cost, budget.unit)} a {budget.period}",
        "Spent": amount(budget.spent, budget.unit),
    }
