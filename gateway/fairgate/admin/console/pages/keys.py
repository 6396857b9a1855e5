"""Finding, creating, rotating and revoking keys."""

from time import time

from sanic import HTTPResponse

from fairgate.admin.console import figures, snippets
from fairgate.admin.console.context import PageContext
from fairgate.admin.console.figures import burn_of
from fairgate.admin.console.forms import Field, Form
from fairgate.admin.console.pages.choices import model_offers, require, team_field
from fairgate.admin.console.routing import oversees, page
from fairgate.infra.config.schema.models import ANY_MODEL
from fairgate.tenancy.key_records import Key

_STATES = {"active": "Working", "ended": "Revoked or expired", "all": "All"}
_GRACES = {
    "0s": "At once. Choose this if it has leaked",
    "1h": "In an hour",
    "24h": "In a day",
    "168h": "In a week",
}
_CLASSES = {"interactive": "Interactive", "batch": "Batch (lower priority)"}
_LIMITS = {"rpm": "Requests a minute", "tpm": "Tokens a minute", "max_inflight": "Requests at once"}
_CLIENTS = {
    "OpenAI SDK": snippets.openai_sdk,
    "Claude Code": snippets.claude_code,
    "Codex": snippets.codex,
}


@page("GET /ui/keys")
async def list_keys(visit: PageContext) -> HTTPResponse:
    state = visit.query.text("state") or "active"
    filters = [
        Field("search", "Search", "search", "Name, owner, project, id or prefix"),
        await team_field(visit, "READ_TEAMS", "All teams"),
        Field("state", "State", "select", choices=_STATES),
    ]
    wanted = visit.query.texts("search", "team") | {"state": "" if state == "all" else state}
    listing = await visit.ask("GET /keys", order="desc", **wanted, **visit.window)
    return visit.render("keys.html", filters=filters, listing=listing)


@page("GET /ui/keys/new")
async def new_key_form(visit: PageContext) -> HTTPResponse:
    require(visit, "CREATE_KEYS")
    fields = [
        Field("name", "Name", hint="What it is for, such as “laptop” or “nightly evals”."),
        await team_field(visit, "CREATE_KEYS", hint="Its use counts against this team."),
        Field("project", "Project", hint="One of the team's projects.", half=True),
        Field("expires_at", "Last day", "date", "Empty for never. Days are in UTC.", half=True),
        Field("class", "Class", "select", "Batch suits jobs that can wait.", _CLASSES, half=True),
        Field("tags", "Tags", hint="For reports, with commas between.", half=True),
        *(Field(name, label, "number", half=True) for name, label in _LIMITS.items()),
    ]
    if visit.may("CONFIGURE_KEYS"):
        hint = "A member's user name. The key ends when they leave. Empty makes it the team's."
        fields.insert(2, Field("owner", "Owner", hint=hint))
    lead = "Its secret is shown once, on the next page. An empty limit leaves the gateway's own."
    return visit.show(Form("Create a key", lead, "Create key", _home(visit), fields))


@page("POST /ui/keys/new")
async def create_key(visit: PageContext) -> HTTPResponse:
    form = visit.form
    given = form.texts("team", "name", "owner", "project", "class", *_LIMITS)
    more = {"tags": form.words("tags"), "expires_at": form.end_of("expires_at")}
    key = await visit.ask("POST /keys", **given, **more)
    return visit.done(f"/ui/keys/{key.id}", "The key is ready.", key.key)


@page("GET /ui/keys/{key_id}")
async def show_key(visit: PageContext, key_id: str) -> HTTPResponse:
    key: Key = await visit.ask("GET /keys/{key_id}", key_id=key_id)
    budgets = (await visit.ask("GET /budgets", kind="key", name=key_id)).budgets
    return visit.render(
        "key.html",
        key=key,
        home=_home(visit),
        limits={label: getattr(key, name) for name, label in _LIMITS.items()},
        burns=[burn_of(budget, time()) for budget in budgets],
        **await set_up(visit, [key]),
    )


@page("GET /ui/keys/{key_id}/rotate")
async def rotate_form(visit: PageContext, key_id: str) -> HTTPResponse:
    lead = "It gets a new secret, and keeps its limits, budgets and history."
    grace = Field("grace_period", "The old secret stops working", "radios", "", _GRACES, "24h")
    facts, back = await _facts(visit, key_id), f"/ui/keys/{key_id}"
    return visit.show(Form("Rotate this key?", lead, "Rotate key", back, [grace], facts, True))


@page("POST /ui/keys/{key_id}/rotate")
async def rotate_key(visit: PageContext, key_id: str) -> HTTPResponse:
    grace = visit.form.text("grace_period")
    made = await visit.ask("POST /keys/{key_id}/rotate", key_id=key_id, grace_period=grace)
    text = f"The key is rotated. Its old secret ends at {figures.minute(made.previous_expires_at)}."
    return visit.done(f"/ui/keys/{key_id}", text, made.key)


@page("GET /ui/keys/{key_id}/revoke")
async def revoke_form(visit: PageContext, key_id: str) -> HTTPResponse:
    lead = "Programs that use it are refused from now on. This cannot be undone."
    facts, back = await _facts(visit, key_id), f"/ui/keys/{key_id}"
    return visit.show(Form("Revoke this key?", lead, "Revoke key", back, (), facts, True))


@page("POST /ui/keys/{key_id}/revoke")
async def revoke_key(visit: PageContext, key_id: str) -> HTTPResponse:
    key = await visit.ask("DELETE /keys/{key_id}", key_id=key_id)
    return visit.done(_home(visit), f"{figures.key_title(key)} is revoked.")


async def set_up(visit: PageContext, keys: list[Key]) -> dict[str, object]:
    """What setup.html needs for the first key that has a working secret."""
    key = next((key for key in keys if key.has_secret and key.state == "active"), None)
    models = []
    if key and visit.may("READ_TEAMS", key.scope):
        team = await visit.ask("GET /teams/{team}", team=key.team)
        offered = [model.name for model in await model_offers(visit, team.models)]
        # The model "*" takes any name but its own, so the reader has to fill one in.
        models = [name for name in offered if name != ANY_MODEL]
        models += ["MODEL_NAME"] * (ANY_MODEL in offered)
    asked = visit.query.text("model")
    model = asked if asked in models else next(iter(models), None)
    return {"models": models, "model": model, "clients": _CLIENTS}


async def _facts(visit: PageContext, key_id: str) -> dict[str, str]:
    key: Key = await visit.ask("GET /keys/{key_id}", key_id=key_id)
    require(visit, "WRITE_KEYS", key.scope)
    return {
        "Name": figures.key_title(key),
        "Secret": key.prefix and f"{key.prefix}…",
        "Team": key.team,
        "Owner": key.owner or "",
    }


def _home(visit: PageContext) -> str:
    return "/ui/keys" if oversees(visit.me) else "/ui/me"
