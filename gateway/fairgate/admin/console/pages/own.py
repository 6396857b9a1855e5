"""A researcher's own page: their keys, what is left, and how to connect."""

from sanic import HTTPResponse

from fairgate.admin.console.context import PageContext
from fairgate.admin.console.figures import key_title
from fairgate.admin.console.forms import Field
from fairgate.admin.console.pages.choices import team_field
from fairgate.admin.console.pages.keys import set_up
from fairgate.admin.console.rendering import redirect
from fairgate.admin.console.routing import page
from fairgate.admin.console.spending import own_totals
from fairgate.admin.handlers.lookups import Remainder


@page("GET /ui/me")
async def own_page(visit: PageContext) -> HTTPResponse:
    if visit.me.name is None:  # the master key owns nothing
        return redirect("/ui/keys")
    mine = {"owner": visit.me.name, "state": "active", "order": "desc"}
    listing = await visit.ask("GET /keys", **mine, **visit.window)
    left: dict[tuple[str, ...], Remainder] = {}
    for key in listing.keys:
        for each in (await visit.ask("GET /keys/{key_id}/budgets", key_id=key.id)).budgets:
            left[each.kind, each.name, each.model, each.unit, each.period] = each
    team = await team_field(visit, "CREATE_KEYS")
    return visit.render(
        "own.html",
        listing=listing,
        left=sorted(left.values(), key=lambda each: each.remaining > 0),
        labels={key.id: key_title(key) for key in listing.keys},
        totals=await own_totals(visit),
        fields=[Field("name", "Name", hint="Such as “laptop”"), team] if team.choices else [],
        **await set_up(visit, listing.keys),
    )


@page("POST /ui/me")
async def create_own_key(visit: PageContext) -> HTTPResponse:
    key = await visit.ask("POST /keys", owner=visit.me.name, **visit.form.texts("team", "name"))
    return visit.done("/ui/me", "Your key is ready.", key.key)
