"""Who holds which role."""

from dataclasses import replace

from sanic import HTTPResponse

from fairgate.admin.console.context import PageContext
from fairgate.admin.console.figures import ROLES
from fairgate.admin.console.forms import Field, Form
from fairgate.admin.console.pages.choices import org_field, require, team_field
from fairgate.admin.console.routing import page
from fairgate.tenancy.access import EVERYWHERE
from fairgate.wire.errors import ApiError, invalid

_LIST = "/ui/members"
_ROLE = ("user", "role", "org", "team")


@page("GET /ui/members")
async def list_members(visit: PageContext) -> HTTPResponse:
    listing = await visit.ask("GET /members", team=visit.query.text("team"), **visit.window)
    filters = [await team_field(visit, "READ_USERS", "All teams")]
    return visit.render("members.html", listing=listing, filters=filters)


@page("GET /ui/members/add")
async def add_form(visit: PageContext) -> HTTPResponse:
    require(visit, "GRANT_ROLES")
    count = 6 if visit.may("GRANT_ADMINS", EVERYWHERE) else 4 if visit.may("GRANT_ADMINS") else 2
    fields = [
        Field("user", "User name", hint="The name that they sign in with.", required=True),
        Field("role", "Role", "select", choices=dict(list(ROLES.items())[:count])),
        await team_field(visit, "GRANT_ROLES", "None" if count > 2 else ""),
    ]
    if count > 2:
        org = await org_field(visit, "GRANT_ADMINS", "None", "For a role on all its teams.")
        team = replace(fields.pop(), hint="For a role on one team.", half=True)
        fields += [team, replace(org, half=True)]
    if visit.may("CREATE_USERS"):
        fields.append(Field("create", "New person", "checks", choices={"yes": "Create the user"}))
    lead = "A member can create keys of their own. A viewer reads keys, budgets and spend."
    return visit.show(Form("Grant a role", lead, "Grant role", _LIST, fields))


@page("POST /ui/members/add")
async def add_member(visit: PageContext) -> HTTPResponse:
    given = visit.form.texts(*_ROLE)
    try:
        await _grant(visit, given)
    except ApiError as error:
        if error.code == "user_not_found" or error.param == "name":
            raise invalid("user", error.message.replace("'name'", "'user'")) from None
        raise
    return visit.done(_LIST, f"{given['user']} has the role now.")


@page("GET /ui/members/remove")
async def remove_form(visit: PageContext) -> HTTPResponse:
    require(visit, "GRANT_ROLES")
    user, role, org, team = visit.query.texts(*_ROLE).values()
    facts = {"User": user, "Role": ROLES.get(role, role), "Organisation": org, "Team": team}
    lead = "The keys that they own in a team which they leave by this are revoked for good."
    return visit.show(Form("Remove this role?", lead, "Remove role", _LIST, (), facts, True))


@page("POST /ui/members/remove")
async def remove_member(visit: PageContext) -> HTTPResponse:
    given = visit.query.texts(*_ROLE)
    await visit.ask("DELETE /users/{user}/roles", **given)
    return visit.done(_LIST, f"{given['user']} no longer has the role.")


async def _grant(visit: PageContext, given: dict[str, str]) -> None:
    """The role is tried first, so that a wrong one leaves no user behind."""
    try:
        await visit.ask("PUT /users/{user}/roles", **given)
    except ApiError as error:
        if error.code != "user_not_found" or not visit.form.text("create"):
            raise
        await visit.ask("POST /users", name=given["user"])
        await visit.ask("PUT /users/{user}/roles", **given)
