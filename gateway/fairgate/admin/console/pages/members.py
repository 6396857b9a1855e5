"""Who holds which role."""

from dataclasses import replace
from typing import Any

from sanic import HTTPResponse

from fairgate.admin.console.context import PageContext
from fairgate.admin.console.figures import ROLES
from fairgate.admin.console.forms import Field, Form
from fairgate.admin.console.pages.choices import org_field, require, team_field
from fairgate.admin.console.routing import page, shows_form, takes_form
from fairgate.tenancy.access import EVERYWHERE
from fairgate.wire.admin.users import CREATE_USER, GRANT_ROLE, LIST_MEMBERS, REMOVE_ROLE
from fairgate.wire.errors import ApiError, invalid

_LIST = "/ui/members"
_ROLE = ("user", "role", "org", "team")


@page("GET /ui/members")
async def list_members(ctx: PageContext) -> HTTPResponse:
    listing = await ctx.call(LIST_MEMBERS, team=ctx.query.text("team"), **ctx.window)
    filters = [await team_field(ctx, "READ_USERS", "All teams")]
    return ctx.render("members.html", listing=listing, filters=filters)


@shows_form(GRANT_ROLE)
async def add_form(ctx: PageContext) -> HTTPResponse:
    require(ctx, "GRANT_ROLES")
    count = 6 if ctx.may("GRANT_ADMINS", EVERYWHERE) else 4 if ctx.may("GRANT_ADMINS") else 2
    team = await team_field(ctx, "GRANT_ROLES", "None" if count > 2 else "")
    layout: dict[str, Any] = {
        "user": Field("user", "User name", hint="The name that they sign in with.", required=True),
        "role": {"choices": dict(list(ROLES.items())[:count])},
        "team": team,
    }
    if count > 2:
        org = await org_field(ctx, "GRANT_ADMINS", "None", "For a role on all its teams.")
        layout["team"] = replace(team, hint="For a role on one team.", half=True)
        layout["org"] = replace(org, half=True)
    # A team's admins grant nothing on an organisation.
    fields = ctx.fields(GRANT_ROLE, omit=() if count > 2 else ("org",), **layout)
    if ctx.may("CREATE_USERS"):
        fields.append(Field("create", "New person", "checks", choices={"yes": "Create the user"}))
    lead = "A member can create keys of their own. A viewer reads keys, budgets and spend."
    return ctx.show(Form("Grant a role", lead, "Grant role", _LIST, fields))


@takes_form(GRANT_ROLE)
async def add_member(ctx: PageContext) -> HTTPResponse:
    user = ctx.form.text("user")
    try:
        await _grant(ctx, user)
    except ApiError as error:
        if error.code == "user_not_found" or error.param == "name":
            raise invalid("user", error.message.replace("'name'", "'user'")) from None
        raise
    return ctx.done(_LIST, f"{user} has the role now.")


@shows_form(REMOVE_ROLE)
async def remove_form(ctx: PageContext) -> HTTPResponse:
    require(ctx, "GRANT_ROLES")
    user, role, org, team = ctx.query.texts(*_ROLE).values()
    facts = {"User": user, "Role": ROLES.get(role, role), "Organisation": org, "Team": team}
    lead = "The keys that they own in a team which they leave by this are revoked for good."
    return ctx.show(Form("Remove this role?", lead, "Remove role", _LIST, (), facts, True))


@takes_form(REMOVE_ROLE)
async def remove_member(ctx: PageContext) -> HTTPResponse:
    given = ctx.query.texts(*_ROLE)
    await ctx.call(REMOVE_ROLE, **given)
    return ctx.done(_LIST, f"{given['user']} no longer has the role.")


async def _grant(ctx: PageContext, user: str) -> None:
    """Grants the role, creating the user if asked.

    The role is tried first, so that a wrong one leaves no user behind.
    """
    try:
        await ctx.submit(GRANT_ROLE, user=user)
    except ApiError as error:
        if error.code != "user_not_found" or not ctx.form.text("create"):
            raise
        await ctx.call(CREATE_USER, name=user)
        await ctx.submit(GRANT_ROLE, user=user)
