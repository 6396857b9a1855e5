"""The first page: this month's use, and what needs a look."""

from time import time

from sanic import HTTPResponse

from fairgate.admin.console.context import PageContext
from fairgate.admin.console.figures import burn_of
from fairgate.admin.console.rendering import redirect
from fairgate.admin.console.routing import oversees, page, sees_shares
from fairgate.admin.console.spending import key_labels, spending, this_month

SHOWN = 4


@page("GET /ui/")
async def overview(visit: PageContext) -> HTTPResponse:
    if not oversees(visit.me):
        return redirect("/ui/me")
    listing = await visit.ask("GET /budgets")
    budgets = listing.budgets
    if listing.next:  # those of keys come first, and must not hide the ones that matter more
        budgets = [b for b in budgets if b.kind not in ("org", "team")]
        for kind in ("org", "team"):
            budgets += (await visit.ask("GET /budgets", kind=kind)).budgets
    burns = [burn_of(budget, time()) for budget in budgets]
    burns = sorted(burns, key=lambda burn: (burn.state == "fine", -burn.used))[:SHOWN]
    return visit.render(
        "overview.html",
        days=this_month(),
        spent=await spending(visit, this_month(), "team", top=6),
        burns=burns,
        labels=await key_labels(visit, (burn.budget for burn in burns)),
        pools=(await visit.ask("GET /fairshare")).pools if sees_shares(visit.me) else [],
        down=await _down(visit) if visit.may("READ_GATEWAY") else [],
    )


async def _down(visit: PageContext) -> list[str]:
    upstreams = (await visit.ask("GET /upstreams")).upstreams
    sidecars = (await visit.ask("GET /sidecars")).sidecars
    return sorted({f"upstream {each.name}" for each in upstreams if not each.healthy}) + [
        f"the {each.name} sidecar"
        for each in sidecars
        if sum(instance.healthy for instance in each.instances) < each.expected
    ]
