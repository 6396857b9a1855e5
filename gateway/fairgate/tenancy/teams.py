"""Teams and their model lists. A team's name is unique across organisations."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct, structs

from fairgate.audit.changes import change
from fairgate.store import Database
from fairgate.store.database import Row
from fairgate.tenancy.access import Reach, Scope
from fairgate.tenancy.fields import check_name, disabled, missing, taken
from fairgate.tenancy.orgs import active_org
from fairgate.tenancy.revocation import disable_teams
from fairgate.tenancy.rows import (
    Source,
    Where,
    find_row,
    moment,
    moment_or_none,
    now_ms,
    pack,
    unpack,
)

_SELECT = "SELECT name, org, models, disabled_ms FROM teams"


class Team(Struct, frozen=True):
    """An empty `models` allows every model."""

    name: str
    org: str
    models: tuple[str, ...]
    disabled_at: datetime | None

    @property
    def scope(self) -> Scope:
        return Scope(self.org, self.name)


async def find_team(source: Source, name: str) -> Team | None:
    row = await find_row(source, f"{_SELECT} WHERE name = $1", name)
    return _team(row) if row else None


async def active_team(source: Source, name: str, param: str | None = None) -> Team:
    team = await find_team(source, name)
    if team is None:
        raise missing("team", name, param)
    if team.disabled_at:
        raise disabled("team", name, param)
    return team


async def list_teams(
    db: Database, reach: Reach | None, org: str | None, after: str | None, limit: int
) -> list[Team]:
    where = Where()
    where.within(reach, org="org", team="name")
    where.equal("org", org)
    return [_team(row) for row in await where.page(db, _SELECT, "name", after, limit)]


async def create_team(db: Database, actor: str, name: str, org: str) -> Team:
    """A disabled team of the same organisation is enabled again, without its projects and keys."""
    check_name("name", name)
    async with change(db, actor=actor, action="team.created", target=name) as made:
        await active_org(made.session, org)
        made.before = known = await find_team(made.session, name)
        if known and (known.org != org or not known.disabled_at):
            raise taken("team", name)
        await made.session.execute(
            "INSERT INTO teams (name, org) VALUES ($1, $2)"
            " ON CONFLICT (name) DO UPDATE SET disabled_ms = NULL",
            name,
            org,
        )
        made.after = team = Team(name, org, known.models if known else (), None)
    return team


async def disable_team(db: Database, actor: str, name: str) -> Team:
    async with change(db, actor=actor, action="team.disabled", target=name) as made:
        made.before = team = await find_team(made.session, name)
        if team is None:
            raise missing("team", name)
        if not team.disabled_at:
            now = now_ms()
            await disable_teams(made.session, "name", name, now)
            team = structs.replace(team, disabled_at=moment(now))
        made.after = team
    return team


async def set_models(db: Database, actor: str, name: str, models: Sequence[str]) -> Team:
    chosen = tuple(sorted(set(models)))
    async with change(db, actor=actor, action="team.models_set", target=name) as made:
        made.before = known = await active_team(made.session, name)
        await made.session.execute(
            "UPDATE teams SET models = $1 WHERE name = $2", pack(chosen), name
        )
        made.after = team = structs.replace(known, models=chosen)
    return team


def _team(row: Row) -> Team:
    name, org, models, disabled_ms = row
    return Team(name, org, unpack(models), moment_or_none(disabled_ms))
