"""Finding keys among many."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from fairgate.admin.paging import Page
from fairgate.store import Database, storable
from fairgate.tenancy.access import Reach
from fairgate.tenancy.key_records import SELECT_KEYS, Key, key_of
from fairgate.tenancy.rows import Where, now_ms

_SEARCHED = ("k.name", "k.id", "k.prefix", "k.project", "u.name")


class KeyQuery(Page, frozen=True, kw_only=True):
    """`search` is a part of a key's name, id, prefix, project or owner."""

    team: str | None = None
    owner: str | None = None
    search: Annotated[str, Meta(max_length=200)] | None = None
    state: Literal["active", "ended"] | None = None
    order: Literal["asc", "desc"] = "asc"


async def search_keys(db: Database, query: KeyQuery, reach: Reach | None) -> Sequence[Key]:
    after, limit = query.window
    where = Where()
    where.within(reach, org="t.org", team="k.team", owner="k.owner_id")
    where.equal("k.team", query.team)
    where.equal("u.name", query.owner)
    if query.search:
        if not storable(query.search):
            return []
        part = where.mark(query.search)
        where.add(" OR ".join(f"STRPOS(LOWER({each}), LOWER({part})) > 0" for each in _SEARCHED))
    if query.state:
        unexpired = f"(k.expires_ms IS NULL OR k.expires_ms > {where.mark(now_ms())})"
        active = f"k.revoked_ms IS NULL AND {unexpired}"
        where.add(active if query.state == "active" else f"NOT ({active})")
    if query.order == "asc":
        rows = await where.page(db, SELECT_KEYS, "k.id", after, limit)
    else:
        if after:
            where.add(f"k.id < {where.mark(after)}")
        rows = await where.page(db, SELECT_KEYS, "k.id DESC", None, limit)
    return [key_of(row) for row in rows]
