"""Finds, creates and disables organisations."""

from datetime import datetime

from msgspec import Struct

from fairgate.infra.store import Database
from fairgate.infra.store.database import Row
from fairgate.records.audit.changes import change
from fairgate.tenancy.access import Reach
from fairgate.tenancy.revocation import disable_teams
from fairgate.tenancy.rows import (
    Source,
    Where,
    check_name,
    disabled,
    find_row,
    missing,
    moment_or_none,
    now_ms,
    taken,
)

_SELECT = "SELECT name, disabled_ms FROM orgs"


class Org(Struct, frozen=True):
    name: str
    disabled_at: datetime | None


async def find_org(source: Source, name: str) -> Org | None:
    row = await find_row(source, f"{_SELECT} WHERE name = $1", name)
    return _org(row) if row else None


async def active_org(source: Source, name: str) -> Org:
    """Returns the organisation that the field `org` names, or refuses if it is not enabled."""
    org = await find_org(source, name)
    if org is None:
        raise missing("organisation", name, "org")
    if org.disabled_at:
        raise disabled("organisation", name, "org")
    return org


async def list_orgs(db: Database, reach: Reach | None, after: str | None, limit: int) -> list[Org]:
    where = Where()
    where.within(reach, org="name")
    return [_org(row) for row in await where.page(db, _SELECT, "name", after, limit)]


async def create_org(db: Database, actor: str, name: str) -> Org:
    """Creates an organisation, or enables a disabled one without its teams."""
    check_name("name", name)
    async with change(db, actor=actor, action="org.created", target=name) as made:
        made.before = known = await find_org(made.session, name)
        if known and not known.disabled_at:
            raise taken("organisation", name)
        await made.session.execute(
            "INSERT INTO orgs (name) VALUES ($1)"
            " ON CONFLICT (name) DO UPDATE SET disabled_ms = NULL",
            name,
        )
        made.after = org = Org(name, None)
    return org


async def disable_org(db: Database, actor: str, name: str) -> Org:
    async with change(db, actor=actor, action="org.disabled", target=name) as made:
        made.before = org = await find_org(made.session, name)
        if org is None:
            raise missing("organisation", name)
        if not org.disabled_at:
            now = now_ms()
            await made.session.execute(
                "UPDATE orgs SET disabled_ms = $1 WHERE name = $2", now, name
            )
            await disable_teams(made.session, "org", name, now)
            org = _org((name, now))
        made.after = org
    return org


def _org(row: Row) -> Org:
    return Org(row[0], moment_or_none(row[1]))
