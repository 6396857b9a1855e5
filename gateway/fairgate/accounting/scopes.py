"""What the scopes of budgets have used since a midnight."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from fairgate.accounting.days import DAY_MS
from fairgate.accounting.rollups import money, money_sql
from fairgate.store import Database, storable

Kind = Literal["org", "team", "project", "key", "tag"]

_SELECT = (
    f"SELECT name, model, SUM(requests), SUM(prompt_tokens), SUM(completion_tokens), {money_sql()}"
    " FROM scope_days WHERE kind = $1 AND day_ms >= $2 {} GROUP BY model, name"
)
_ALL, _ONE, _SOME = map(_SELECT.format, ["", "AND name = $3", "AND name = ANY($3)"])


class Totals(Struct, frozen=True, gc=False):
    """`gpu_hours` and `usd` are in 10^-12 of their unit."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    gpu_hours: int = 0
    usd: int = 0


async def scope_totals(
    db: Database, kind: Kind, since_ms: int, names: Collection[str] | None
) -> dict[tuple[str, str], Totals]:
    """By name and model, from one snapshot. What has no use is absent; `None` is every name.

    A project is named "team/project", and a key by its id.
    """
    if since_ms % DAY_MS:
        raise ValueError("since_ms must be a midnight in UTC")
    wanted = None if names is None else list(filter(storable, names))
    if wanted is None:
        rows = await db.poll(_ALL, kind, since_ms)
    elif len(wanted) == 1:
        rows = await db.fetch(_ONE, kind, since_ms, wanted[0])
    else:
        rows = await db.poll(_SOME, kind, since_ms, wanted) if wanted else []
    return {
        (name, model): Totals(int(requests), int(prompt), int(completion), *money(cost))
        for name, model, requests, prompt, completion, *cost in rows
    }
