"""Where a thing belongs, given the kind and name by which budgets and allow-lists refer to it."""

from collections.abc import Collection

from fairgate.infra.config.values import NAME_PATTERN
from fairgate.infra.store import Database
from fairgate.tenancy.access import EVERYWHERE, Scope
from fairgate.tenancy.rows import rows_among

# For each kind: a query for its name and the fields of a scope, and the name's column.
_QUERIES = {
    "org": ("SELECT name, name FROM orgs", "name"),
    "team": ("SELECT name, org, name FROM teams", "name"),
    "project": (
        "SELECT p.team || '/' || p.name, t.org, t.name"
        " FROM projects p JOIN teams t ON t.name = p.team",
        "(p.team || '/' || p.name)",
    ),
    "key": (
        "SELECT k.id, t.org, t.name, k.owner_id FROM api_keys k JOIN teams t ON t.name = k.team",
        "k.id",
    ),
}


async def locate(db: Database, kind: str, names: Collection[str]) -> dict[str, Scope]:
    """Returns the scope of each name that exists. A tag exists as soon as it is named."""
    if kind == "tag":
        return {name: EVERYWHERE for name in names if NAME_PATTERN.fullmatch(name)}
    return {name: Scope(*rest) for name, *rest in await rows_among(db, *_QUERIES[kind], names)}
