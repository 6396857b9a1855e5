"""Brings the configured organisations and teams into the store."""

from fairgate.config import schema
from fairgate.store import Database, change


async def ensure_tenants(db: Database, orgs: tuple[schema.Org, ...]) -> None:
    """Nothing is removed: a team that has left the configuration keeps its keys."""
    async with change(db, actor="configuration", action="tenants.synced", target="tenants") as made:
        session = made.session
        known_orgs = {name for (name,) in await session.fetch("SELECT name FROM orgs")}
        known = {row[0]: row[1] for row in await session.fetch("SELECT name, org FROM teams")}
        new_orgs = [org.name for org in orgs if org.name not in known_orgs]
        placed = {team: org for team, org in _teams(orgs, known).items() if known.get(team) != org}

        for name in new_orgs:
            await session.execute("INSERT INTO orgs (name) VALUES ($1)", name)
        for team, org in placed.items():
            await session.execute(
                "INSERT INTO teams (name, org) VALUES ($1, $2)"
                " ON CONFLICT (name) DO UPDATE SET org = excluded.org",
                team,
                org,
            )
        made.before = {"orgs": [], "teams": {team: known[team] for team in placed if team in known}}
        made.after = {"orgs": new_orgs, "teams": placed}


def _teams(orgs: tuple[schema.Org, ...], known: dict[str, str]) -> dict[str, str]:
    """Each team's organisation. An implied team yields to any other holder of its name."""
    implied = {org.name: org.name for org in orgs if not org.team and org.name not in known}
    return implied | {team.name: org.name for org in orgs for team in org.team}
