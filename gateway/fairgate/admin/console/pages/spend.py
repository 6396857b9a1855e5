"""Spend over time, and the same as CSV."""

from datetime import timedelta

from sanic import HTTPResponse

from fairgate.admin.console.context import PAGE_SIZE, PageContext
from fairgate.admin.console.figures import MEASURES
from fairgate.admin.console.forms import Field
from fairgate.admin.console.routing import oversees, page
from fairgate.admin.console.spending import Days, spending, this_month, today
from fairgate.admin.handlers.reports import render_spend
from fairgate.wire.admin.reports import GET_SPEND
from fairgate.wire.errors import ApiError, invalid

MAX_DAYS = 366

_GROUPS = {
    "team": "Team",
    "org": "Organisation",
    "project": "Project",
    "user": "Person",
    "key": "Key",
    "model": "Model",
    "pool": "Pool",
    "tag": "Tag",
    "borrowed": "Own or borrowed",
}


@page("GET /ui/spend")
async def show_spend(ctx: PageContext) -> HTTPResponse:
    days, group, spent = this_month(), _usual_group(ctx), None
    try:
        days, group = _days(ctx), _choice(ctx, "group_by", _GROUPS) or group
        spent = await spending(ctx, days, group, PAGE_SIZE, _choice(ctx, "measure", MEASURES))
    except ApiError as error:
        if error.status != 400:
            raise
        ctx.error = error
    month = this_month()
    before = month.first - timedelta(days=1)
    return ctx.render(
        "spend.html",
        spent=spent,
        days=days,
        group=group,
        group_label=_GROUPS[group],
        presets={
            "This month": month,
            "Last month": Days(before.replace(day=1), before),
            "7 days": Days(today() - timedelta(days=6), today()),
            "90 days": Days(today() - timedelta(days=89), today()),
        },
        filters=[
            Field("from", "From", "date", default=days.first.isoformat()),
            Field("to", "Through", "date", default=days.last.isoformat()),
            Field("group_by", "Group by", "select", "", _GROUPS, group),
            Field("measure", "Chart", "select", "", MEASURES, spent.measure if spent else ""),
        ],
    )


@page("GET /ui/spend.csv")
async def download_spend(ctx: PageContext) -> HTTPResponse:
    days, group = _days(ctx), _choice(ctx, "group_by", _GROUPS) or _usual_group(ctx)
    groups = f"day,{group}" if ctx.query.text("daily") else group
    report = await ctx.call(GET_SPEND, group_by=groups, format="csv", **days.bounds)
    response = await render_spend(report)
    name = f"spend-{days.first}-to-{days.last}-by-{groups.replace(',', '-')}.csv"
    response.headers["content-disposition"] = f'attachment; filename="{name}"'
    return response


def _usual_group(ctx: PageContext) -> str:
    return "team" if oversees(ctx.me) else "key"


def _days(ctx: PageContext) -> Days:
    last = ctx.query.day("to") or today()
    first = ctx.query.day("from") or last.replace(day=1)
    if last < first:
        raise invalid("to", "The last day cannot be before the first.")
    if (last - first).days >= MAX_DAYS:
        raise invalid("from", f"A period can have at most {MAX_DAYS} days.")
    return Days(first, last)


def _choice(ctx: PageContext, name: str, choices: dict[str, str]) -> str:
    if (chosen := ctx.query.text(name)) and chosen not in choices:
        raise invalid(name, f"'{name}' must be one of the choices.")
    return chosen
