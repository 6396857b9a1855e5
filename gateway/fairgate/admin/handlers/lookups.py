"""Reading one key or team, what a key has left, and the models there are."""

from datetime import datetime
from decimal import Decimal
from time import time

from msgspec import Struct

from fairgate.admin.calls import AdminCall, Backend
from fairgate.admin.handlers.keys import permitted_key
from fairgate.admin.handlers.teams import permitted_team
from fairgate.admin.router import AdminRouter
from fairgate.records.budgets.book import Scope
from fairgate.records.budgets.definitions import Kind, Period, Unit
from fairgate.tenancy.access import Permission
from fairgate.tenancy.key_records import Key
from fairgate.tenancy.teams import Team, covers, list_teams


class Remainder(Struct, frozen=True):
    kind: Kind
    name: str
    model: str
    unit: Unit
    period: Period
    remaining: Decimal
    resets_at: datetime


class Remainders(Struct):
    budgets: list[Remainder]


class ModelOffer(Struct, rename={"class_": "class"}):
    name: str
    class_: str
    hosted: bool  # a team has it only if its list names it


class ModelOffers(Struct):
    models: list[ModelOffer]


def add_lookup_routes(desk: AdminRouter, backend: Backend) -> None:
    db = backend.db

    @desk.route("GET /admin/keys/{key_id}", Permission.READ_KEYS, scoped=True)
    async def get_key(call: AdminCall, key_id: str) -> Key:
        """Shows a key, without its secret."""
        return await permitted_key(db, call, key_id)

    # It tells what /v1/usage tells the key's holder, so it takes the right to get a new secret.
    @desk.route("GET /admin/keys/{key_id}/budgets", Permission.WRITE_KEYS, scoped=True)
    async def get_remainders(call: AdminCall, key_id: str) -> Remainders:
        """Shows what remains of every budget over a working key."""
        key, now = await permitted_key(db, call, key_id), time()
        key.check_in_force()
        scopes: list[Scope] = [("key", key.id), ("project", f"{key.team}/{key.project or ''}")]
        scopes += [("team", key.team), ("org", key.org), *(("tag", tag) for tag in key.tags)]
        book = backend.budgets.book
        views = [meter.view(now) for scope in scopes for meter in book.of_scope(scope, now)]
        fields = Remainder.__struct_fields__
        return Remainders([Remainder(*(getattr(view, name) for name in fields)) for view in views])

    @desk.route("GET /admin/teams/{team}", Permission.READ_TEAMS, scoped=True)
    async def get_team(call: AdminCall, team: str) -> Team:
        """Shows a team."""
        return await permitted_team(db, call, team)

    @desk.route("GET /admin/models", Permission.READ_TEAMS, scoped=True)
    async def list_model_offers(call: AdminCall) -> ModelOffers:
        """Lists the configured models. A team's members and viewers see those that it may use."""
        models, reach = list(backend.config().model), call.reach
        if reach and not reach.orgs and not call.principal.may_somewhere(Permission.WRITE_MODELS):
            theirs = await list_teams(db, reach, None, None, len(reach.teams))
            models = [
                model
                for model in models
                if model.class_ != "guard"
                and any(covers(team.models, model.name, model.is_hosted) for team in theirs)
            ]
        return ModelOffers([ModelOffer(m.name, m.class_, m.is_hosted) for m in models])
