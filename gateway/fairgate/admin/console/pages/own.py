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
from fairgate.admin.handlers.keys import Remainder
from fairgate.wire.admin.keys import CREATE_KEY, GET_REMAINDERS, LIST_KEYS


@page("GET /ui/me")
async def own_page(ctx: PageContext) -> HTTPResponse:
    if ctx.me.name is None:  # the master key owns nothing
        return redirect("/ui/keys")
    mine = {"owner": ctx.me.name, "state": "active", "order": "desc"}
    listing = await ctx.call(LIST_KEYS, **mine, **ctx.window)
    left: dict[tuple[str, ...], Remainder] = {}
    for key in listing.keys:
        for each in (await ctx.call(GET_REMAINDERS, key_id=key.id)).budgets:
            left[each.kind, each.name, each.model, each.unit, each.period] = each
    team = await team_field(ctx, "CREATE_KEYS")
    return ctx.render(
        "own.html",
        listing=listing,
        left=sorted(left.values(), key=lambda each: each.remaining > 0),
        labels={key.id: key_title(key) for key in listing.keys},
        totals=await own_totals(ctx),
        fields=[Field("name", "Name", hint="Such as “laptop”"), team] if team.choices else [],
        **await set_up(ctx, listing.keys),
    )


@page("POST /ui/me")
async def create_own_key(ctx: PageContext) -> HTTPResponse:
    key = await ctx.call(CREATE_KEY, owner=ctx.me.name, **ctx.form.texts("team", "name"))
    return ctx.done("/ui/me", "Your key is ready.", key.key)
