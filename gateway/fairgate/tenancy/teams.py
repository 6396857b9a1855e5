"""Teams, with their model lists and their projects.

A team's name is unique across organisations. An organisation's admins grant a team its models, and
the team's own admins choose among those. A project is a part of a team that keys, budgets and
reports can name.
"""

from collections.abc import Collection, Sequence
from datetime import datetime

from msgspec import Struct, structs

from fairgate.infra.store import Database, Session
from fairgate.infra.store.database import Row
from fairgate.records.audit.changes import change
from fairgate.tenancy.access import Reach, Scope
from fairgate.tenancy.orgs import active_org
from fairgate.tenancy.revocation import disable_teams, revoke_keys
from fairgate.tenancy.rows import (
    Source,
    Where,
    check_name,
    disabled,
    find_row,
    missing,
    moment,
    moment_or_none,
    now_ms,
    pack,
    taken,
    unpack,
)
from fairgate.wire.errors import ApiError, quoted

_SELECT = "SELECT name, org, models, COALESCE(granted_models, models), disabled_ms FROM teams"
_SELECT_PROJECTS = "SELECT team, name, disabled_ms FROM projects"


class Team(Struct, frozen=True):
    """It may use `models`, which its admins choose among `granted_models`.

    An empty list stands for every model that is not hosted.
    """

    name: str
    org: str
    models: tuple[str, ...]
    granted_models: tuple[str, ...]
    disabled_at: datetime | None

    @property
    def scope(self) -> Scope:
        return Scope(self.org, self.name)


class Project(Struct, frozen=True):
    team: str
    name: str
    disabled_at: datetime | None


def covers(model_list: Sequence[str], model: str, hosted: bool) -> bool:
    """Says whether a team's list allows a model. An empty one allows all that are not hosted."""
    return model in model_list if model_list else not hosted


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
    """Creates a team, or enables the organisation's disabled one without its projects and keys."""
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
        made.after = team = await active_team(made.session, name)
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
    """Grants these models, in place of any earlier grant and choice."""
    async with change(db, actor=actor, action="team.models_set", target=name) as made:
        made.before = await active_team(made.session, name)
        made.after = team = await _save_models(made.session, name, models, models)
    return team


async def choose_models(
    db: Database, actor: str, name: str, models: Sequence[str], hosted: Collection[str]
) -> Team:
    """Narrows the list within the grant, as a team's admins may. An empty one restores it."""
    async with change(db, actor=actor, action="team.models_set", target=name) as made:
        made.before = known = await active_team(made.session, name)
        granted = known.granted_models
        for model in models:
            if not covers(granted, model, model in hosted):
                message = f"Only the organisation's admins may give the team {quoted(model)}."
                raise ApiError(403, "forbidden", message, param="models")
        made.after = team = await _save_models(made.session, name, models or granted, granted)
    return team


async def _save_models(
    session: Session, name: str, models: Sequence[str], granted: Sequence[str]
) -> Team:
    await session.execute(
        "UPDATE teams SET models = $2, granted_models = NULLIF($3, $2) WHERE name = $1",
        *(name, pack(sorted(set(models))), pack(sorted(set(granted)))),
    )
    return await active_team(session, name)


def _team(row: Row) -> Team:
    name, org, models, granted, disabled_ms = row
    return Team(name, org, unpack(models), unpack(granted), moment_or_none(disabled_ms))


async def find_project(source: Source, team: str, name: str) -> Project | None:
    row = await find_row(source, f"{_SELECT_PROJECTS} WHERE team = $1 AND name = $2", team, name)
    return _project(row) if row else None


async def list_projects(db: Database, team: str, after: str | None, limit: int) -> list[Project]:
    where = Where()
    where.equal("team", team)
    return [_project(row) for row in await where.page(db, _SELECT_PROJECTS, "name", after, limit)]


async def create_project(db: Database, actor: str, team: str, name: str) -> Project:
    """Creates a project, or enables a disabled one without its keys."""
    check_name("name", name)
    async with change(db, actor=actor, action="project.created", target=f"{team}/{name}") as made:
        await active_team(made.session, team)
        made.before = known = await find_project(made.session, team, name)
        if known and not known.disabled_at:
            raise taken("project", name)
        await made.session.execute(
            "INSERT INTO projects (team, name) VALUES ($1, $2)"
            " ON CONFLICT (team, name) DO UPDATE SET disabled_ms = NULL",
            team,
            name,
        )
        made.after = project = Project(team, name, None)
    return project


async def disable_project(db: Database, actor: str, team: str, name: str) -> Project:
    async with change(db, actor=actor, action="project.disabled", target=f"{team}/{name}") as made:
        made.before = project = await find_project(made.session, team, name)
        if project is None:
            raise missing("project", name)
        if not project.disabled_at:
            row = (team, name, now_ms())
            await made.session.execute(
                "UPDATE projects SET disabled_ms = $3 WHERE team = $1 AND name = $2", *row
            )
            await revoke_keys(made.session, "team = $1 AND project = $2", team, name)
            project = _project(row)
        made.after = project
    return project


def _project(row: Row) -> Project:
    return Project(row[0], row[1], moment_or_none(row[2]))
