"""The networks from which the keys of an organisation, a team, or one key may be used."""

from fairgate.infra.config.values import parse_cidr
from fairgate.infra.store import Database
from fairgate.records.audit.changes import change
from fairgate.tenancy.access import Reach
from fairgate.tenancy.rows import Where, find_row, pack, unpack
from fairgate.wire.admin.allowlists import Allowlist
from fairgate.wire.errors import invalid, quoted

_SELECT = (
    "SELECT a.kind, a.name, a.cidrs FROM allowlists a"
    " LEFT JOIN api_keys k ON a.kind = 'key' AND k.id = a.name"
    " LEFT JOIN teams t ON t.name = CASE a.kind WHEN 'team' THEN a.name ELSE k.team END"
)


async def list_allowlists(
    db: Database, reach: Reach | None, after: str | None, limit: int
) -> list[Allowlist]:
    where = Where()
    where.within(reach, org="COALESCE(t.org, a.name)", team="t.name", owner="k.owner_id")
    rows = await where.page(db, _SELECT, "(a.kind || '/' || a.name)", after, limit)
    return [Allowlist(kind, name, unpack(cidrs)) for kind, name, cidrs in rows]


async def set_allowlist(db: Database, actor: str, new: Allowlist) -> Allowlist:
    cidrs = tuple(dict.fromkeys(map(_canonical, new.cidrs)))
    whose = "FROM allowlists WHERE kind = $1 AND name = $2"
    async with change(db, actor=actor, action="allowlist.set", target=new.path) as made:
        row = await find_row(made.session, f"SELECT cidrs {whose}", new.kind, new.name)
        made.before, made.after = unpack(row[0]) if row else (), cidrs
        await made.session.execute(f"DELETE {whose}", new.kind, new.name)
        if cidrs:
            await made.session.execute(
                "INSERT INTO allowlists (kind, name, cidrs) VALUES ($1, $2, $3)",
                new.kind,
                new.name,
                pack(cidrs),
            )
    return Allowlist(new.kind, new.name, cidrs)


def _canonical(text: str) -> str:
    try:
        return parse_cidr(text)
    except ValueError as error:
        raise invalid("cidrs", f"'cidrs' has {quoted(text)}: {error}.") from None
