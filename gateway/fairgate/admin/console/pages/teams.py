"""Teams with their models, tools and projects."""

from sanic import HTTPResponse

from fairgate.admin.console.context import PageContext
from fairgate.admin.console.forms import Field, Form
from fairgate.admin.console.pages.choices import model_offers, org_field, require
from fairgate.admin.console.routing import page
from fairgate.tenancy.teams import Team
from fairgate.wire.errors import invalid

_NAME_HINT = "Letters, digits and . _ @ + -. It cannot be changed later."
_ON_SITE = "Every model that is not hosted, also those added later"


@page("GET /ui/teams")
async def list_teams(visit: PageContext) -> HTTPResponse:
    listing = await visit.ask("GET /teams", **visit.window)
    shares = {org.name: org.share for org in (await visit.ask("GET /orgs")).orgs}
    return visit.render("teams.html", listing=listing, shares=shares)


# Not below /ui/teams/, since "new" is a name that a team can have.
@page("GET /ui/new-team")
async def new_team_form(visit: PageContext) -> HTTPResponse:
    require(visit, "WRITE_TEAMS")
    fields = [
        Field("name", "Name", hint=_NAME_HINT, required=True),
        await org_field(visit, "WRITE_TEAMS", hint="The team uses this organisation's share."),
    ]
    lead = "A disabled team of the same name is enabled again."
    return visit.show(Form("Create a team", lead, "Create team", "/ui/teams", fields))


@page("POST /ui/new-team")
async def create_team(visit: PageContext) -> HTTPResponse:
    team = await visit.ask("POST /teams", **visit.form.texts("name", "org"))
    return visit.done(_path(team.name), "The team is ready. Add its members next.")


@page("GET /ui/teams/{team}")
async def show_team(visit: PageContext, team: str) -> HTTPResponse:
    found: Team = await visit.ask("GET /teams/{team}", team=team)
    members = None
    if visit.may("READ_USERS", found.scope):
        members = await visit.ask("GET /members", team=team, limit=20)
    return visit.render(
        "team.html",
        team=found,
        members=members,
        tools=await visit.ask("GET /teams/{team}/tools", team=team),
        projects=await visit.ask("GET /teams/{team}/projects", team=team, **visit.window),
    )


@page("GET /ui/teams/{team}/models")
async def models_form(visit: PageContext, team: str) -> HTTPResponse:
    found = await _team(visit, team, "WRITE_MODELS")
    lead = "Any other model looks unknown to the team's keys."
    if visit.may("WRITE_TEAMS", found.scope):
        chosen, everything = found.granted_models, _ON_SITE
        offers = [model for model in await model_offers(visit) if model.class_ != "guard"]
        lead += " The team's admins can then narrow the list, but not widen it."
    else:
        chosen, everything = found.models, "Every model that the organisation has granted it"
        offers = await model_offers(visit, found.granted_models)
        lead += " The organisation's admins can grant more."
    reaches = {"all": everything, "some": "Only those ticked below"}
    boxes = {model.name: model.name + " (hosted)" * model.hosted for model in offers}
    fields = [
        Field("reach", "The team may use", "radios", "", reaches, "some" if chosen else "all"),
        Field("models", "Models", "checks", "", boxes, chosen),
    ]
    return visit.show(Form(f"Models of {team}", lead, "Save models", _path(team), fields))


@page("POST /ui/teams/{team}/models")
async def set_models(visit: PageContext, team: str) -> HTTPResponse:
    models = []
    # To the API an empty list means all, which nobody expects from unticking every box.
    if visit.form.text("reach") != "all" and not (models := visit.form.get("models", [])):
        raise invalid("models", "Tick at least one model, or allow every model.")
    await visit.ask("PUT /teams/{team}/models", team=team, models=models)
    return visit.done(_path(team), "The model list is saved.")


@page("GET /ui/teams/{team}/tools")
async def tools_form(visit: PageContext, team: str) -> HTTPResponse:
    await _team(visit, team, "WRITE_TEAMS")
    now = await visit.ask("GET /teams/{team}/tools", team=team)
    hint = "One a line: server.tool, server.* or *. Empty allows none."
    tools = Field("tools", "Tools", "lines", hint, default="\n".join(now.tools))
    lead = "The MCP tools that the team's keys may call."
    facts = {"Servers": ", ".join(now.servers) or "None is configured"}
    return visit.show(Form(f"Tools of {team}", lead, "Save tools", _path(team), [tools], facts))


@page("POST /ui/teams/{team}/tools")
async def set_tools(visit: PageContext, team: str) -> HTTPResponse:
    await visit.ask("PUT /teams/{team}/tools", team=team, tools=visit.form.words("tools"))
    return visit.done(_path(team), "The tool list is saved.")


@page("GET /ui/teams/{team}/disable")
async def disable_form(visit: PageContext, team: str) -> HTTPResponse:
    facts = {"Team": team, "Organisation": (await _team(visit, team, "WRITE_TEAMS")).org}
    lead = "All its keys are revoked for good, and its projects disabled. Reports keep its history."
    return visit.show(
        Form("Disable this team?", lead, "Disable team", _path(team), (), facts, True)
    )


@page("POST /ui/teams/{team}/disable")
async def disable_team(visit: PageContext, team: str) -> HTTPResponse:
    await visit.ask("DELETE /teams/{team}", team=team)
    return visit.done("/ui/teams", f"The team {team} is disabled.")


@page("GET /ui/teams/{team}/projects")
async def new_project_form(visit: PageContext, team: str) -> HTTPResponse:
    await _team(visit, team, "WRITE_PROJECTS")
    name = Field("name", "Name", hint=_NAME_HINT, required=True)
    lead = "A project groups keys, for reports and for a budget of their own."
    return visit.show(Form(f"Add a project to {team}", lead, "Add project", _path(team), [name]))


@page("POST /ui/teams/{team}/projects")
async def create_project(visit: PageContext, team: str) -> HTTPResponse:
    made = await visit.ask("POST /teams/{team}/projects", team=team, name=visit.form.text("name"))
    return visit.done(_path(team), f"The project {made.name} is ready.")


@page("GET /ui/teams/{team}/projects/{project}/disable")
async def disable_project_form(visit: PageContext, team: str, project: str) -> HTTPResponse:
    await _team(visit, team, "WRITE_PROJECTS")
    lead, facts = "All its keys are revoked for good.", {"Project": project, "Team": team}
    form = Form("Disable this project?", lead, "Disable project", _path(team), (), facts, True)
    return visit.show(form)


@page("POST /ui/teams/{team}/projects/{project}/disable")
async def disable_project(visit: PageContext, team: str, project: str) -> HTTPResponse:
    await visit.ask("DELETE /teams/{team}/projects/{project}", team=team, project=project)
    return visit.done(_path(team), f"The project {project} is disabled.")


async def _team(visit: PageContext, name: str, permission: str) -> Team:
    team: Team = await visit.ask("GET /teams/{team}", team=name)
    require(visit, permission, team.scope)
    return team


def _path(team: str) -> str:
    """Only for a team that exists, whose name needs no escaping."""
    return f"/ui/teams/{team}"
