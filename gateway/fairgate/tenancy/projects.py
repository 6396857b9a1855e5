"""Projects: the parts of a team that keys, budgets and reports can name."""

from datetime import datetime

from msgspec import Struct

from fairgate.audit.changes import change
from fairgate.store import Database
from fairgate.store.database import Row
from fairgate.tenancy.fields import check_name, missing, taken
from fairgate.tenancy.revocation import revoke_keys
from fairgate.tenancy.rows import Source, Where, find_row, moment_or_none, now_ms
from fairgate.tenancy.teams import active_team

_SELECT = "SELECT team, name, disabled_ms FROM projects"


class Project(Struct, frozen=True):
    team: str
    name: str
    disabled_at: datetime | None


async def find_project(source: Source, team: str, name: str) -> Project | None:
    row = await find_row(source, f"{_SELECT} WHERE team = $1 AND name = $2", team, name)
    return _project(row) if row else None


async def list_projects(db: Database, team: str, after: str | None, limit: int) -> list[Project]:
    where = Where()
    where.equal("team", team)
    return [_project(row) for row in await where.page(db, _SELECT, "name", after, limit)]


async def create_project(db: Database, actor: str, team: str, name: str) -> Project:
    """A disabled one is enabled again, without its keys."""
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
