"""The first page: this month's use, and what needs a look."""

from time import time

from sanic import HTTPResponse

from fairgate.admin.console.context import PageContext
from fairgate.admin.console.figures import burn_of
from fairgate.admin.console.rendering import redirect
from fairgate.admin.console.routing import oversees, page, sees_shares
from fairgate.admin.console.spending import key_labels, spending, this_month
from fairgate.wire.admin.budgets import LIST_BUDGETS
from fairgate.wire.admin.gateway import GET_ACCOUNTING, GET_FAIRSHARE, LIST_SIDECARS, LIST_UPSTREAMS

SHOWN = 4


@page("GET /ui/")
async def overview(ctx: PageContext) -> HTTPResponse:
    if not oversees(ctx.me):
        return redirect("/ui/me")
    listing = await ctx.call(LIST_BUDGETS)
    budgets = listing.budgets
    if listing.next:  # those of keys come first, and must not hide the ones that matter more
        budgets = [b for b in budgets if b.kind not in ("org", "team")]
        for kind in ("org", "team"):
            budgets += (await ctx.call(LIST_BUDGETS, kind=kind)).budgets
    burns = [burn_of(budget, time()) for budget in budgets]
    burns = sorted(burns, key=lambda burn: (burn.state == "fine", -burn.used))[:SHOWN]
    return ctx.render(
        "overview.html",
        days=this_month(),
        spent=await spending(ctx, this_month(), "team", top=6),
        burns=burns,
        labels=await key_labels(ctx, (burn.budget for burn in burns)),
        pools=(await ctx.call(GET_FAIRSHARE)).pools if sees_shares(ctx.me) else [],
        down=await _down(ctx) if ctx.may("READ_GATEWAY") else [],
        accounting=await ctx.call(GET_ACCOUNTING) if ctx.may("READ_GATEWAY") else None,
    )


async def _down(ctx: PageContext) -> list[str]:
    upstreams = (await ctx.call(LIST_UPSTREAMS)).upstreams
    sidecars = (await ctx.call(LIST_SIDECARS)).sidecars
    return sorted({f"upstream {each.name}" for each in upstreams if not each.healthy}) + [
        f"the {each.name} sidecar"
        for each in sidecars
        if sum(instance.healthy for instance in each.instances) < each.expected
    ]
