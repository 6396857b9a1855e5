"""SCIM's users and groups in the store."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec import Struct, structs

from fairgate.infra.store import Database, Session
from fairgate.tenancy.rows import Source, Where, find_row, now_ms
from fairgate.wire.errors import ApiError


class Stored(Struct):
    """A row of `scim_resources`. The fields are its columns, in order."""

    id: str
    kind: str
    name_key: str
    external_id: str
    user_id: str | None
    active: bool
    document: str
    created_ms: int
    modified_ms: int
    version: int


_COLUMNS = Stored.__struct_fields__
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM scim_resources"


async def select(
    db: Database, where: Where, offset: int, limit: int, after: str = ""
) -> list[Stored]:
    query = f"{_SELECT} WHERE {where} AND id > ${len(where.args) + 1} ORDER BY id"
    rows = await db.scan(f"{query} LIMIT {limit:d} OFFSET {offset:d}", *where.args, after)
    return [Stored(*row) for row in rows]


async def count(db: Database, where: Where) -> int:
    query = f"SELECT COUNT(*) FROM scim_resources WHERE {where}"
    return int((await db.scan(query, *where.args))[0][0])


async def get(source: Source, kind: str, resource_id: str) -> Stored:
    row = await find_row(source, f"{_SELECT} WHERE id = $1 AND kind = $2", resource_id, kind)
    if row is None:
        raise ApiError(404, "", f"There is no such {kind.lower()}.")
    return Stored(*row)


async def members_of(
    source: Source, group_ids: Sequence[str], among: Collection[str] | None = None
) -> dict[str, dict[str, str]]:
    """The document of each member, by group and member id."""
    query = "SELECT group_id, member_id, document FROM scim_members WHERE group_id = ANY($1)"
    only, args = ("", []) if among is None else (" AND member_id = ANY($2)", [list(among)])
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for group_id, member_id, document in await source.fetch(query + only, list(group_ids), *args):
        found[group_id][member_id] = document
    return found


async def drop(store: Session, resource_id: str) -> None:
    """Deletes a resource, and takes it out of the groups that it was in."""
    await store.execute(
        "UPDATE scim_resources SET version = version + 1, modified_ms = $2"
        " WHERE id IN (SELECT group_id FROM scim_members WHERE member_id = $1)",
        resource_id,
        now_ms(),
    )
    await store.execute("DELETE FROM scim_members WHERE member_id = $1", resource_id)
    await store.execute("DELETE FROM scim_resources WHERE id = $1", resource_id)


async def put(store: Session, stored: Stored) -> None:
    marks = ", ".join(f"${number}" for number, _ in enumerate(_COLUMNS, 1))
    changes = ", ".join(f"{name} = excluded.{name}" for name in _COLUMNS[2:])
    await store.execute(
        f"INSERT INTO scim_resources ({', '.join(_COLUMNS)}) VALUES ({marks})"
        f" ON CONFLICT (id) DO UPDATE SET {changes}",
        *structs.astuple(stored),
    )
