"""Totals by UTC day, written in the transaction that inserts their records.

A day is named by its first millisecond.

`usage_days` serves reports. A request is added under each of its tags, or under "" if it has none.
Exactly one of those rows is marked `counts`, and totals that are not by tag read only these.

`scope_days` serves budgets. It is much coarser, so that reading it every few seconds is cheap.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from operator import add, attrgetter
from typing import Any, Literal

from msgspec import Struct

from fairgate.infra.store import Database, Session, Table, storable
from fairgate.records.accounting.record import Record

DAY_MS = 86_400_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# SQLite's integers stop at 64 bits, which is only nine million units. So a sum of costs is kept
# as `cost_high * HALF + cost_low`, and Python joins the two.
HALF = 2**32

_COUNTS = (
    "requests",
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "estimated",
    "unpriced",
)
_SUMS = dict.fromkeys([*_COUNTS, "cost_high", "cost_low"], "bigint")
_NAMES = ("org", "team", "project", "key_id", "user_id", "model", "pool", "unit")
_FLAGS = {"borrowed": "boolean", "counts": "boolean"}

USAGE_DAYS = Table(
    "usage_days", {"day_ms": "bigint"} | dict.fromkeys([*_NAMES, "tag"], "text") | _FLAGS | _SUMS
)
SCOPE_DAYS = Table(
    "scope_days",
    {"kind": "text", "name": "text", "day_ms": "bigint", "model": "text", "unit": "text"} | _SUMS,
)

_group_fields = attrgetter(*_NAMES, "borrowed", "tags")

_Key = tuple[Any, ...]
# The values of `_COUNTS`, and then the whole cost.
_Sums = tuple[int, ...]

Kind = Literal["org", "team", "project", "key", "tag"]


def day_of(time_ms: int) -> int:
    return time_ms - time_ms % DAY_MS


def time_of(time_ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=time_ms)


def date_of(time_ms: int) -> str:
    return time_of(time_ms).date().isoformat()


def ceiling_ms(moment: datetime) -> int:
    return -((_EPOCH - moment) // timedelta(milliseconds=1))


def money_sql(high: str = "cost_high", low: str = "cost_low") -> str:
    """The SQL for the four sums that `money` reads."""
    return ", ".join(
        f"SUM({part}) FILTER (WHERE unit = '{unit}')"
        for unit in ("gpu_hours", "usd")
        for part in (high, low)
    )


def money(parts: Iterable[Any]) -> tuple[int, int]:
    """Joins the sums of `money_sql` into GPU-hours and USD, in 10^-12."""
    gpu_high, gpu_low, usd_high, usd_low = (int(part or 0) for part in parts)
    return gpu_high * HALF + gpu_low, usd_high * HALF + usd_low


_SELECT = (
    f"SELECT name, model, SUM(requests), SUM(prompt_tokens), SUM(completion_tokens), {money_sql()}"
    " FROM scope_days WHERE kind = $1 AND day_ms >= $2 {} GROUP BY model, name"
)
_ALL, _ONE, _SOME = map(_SELECT.format, ["", "AND name = $3", "AND name = ANY($3)"])


class Totals(Struct, frozen=True, gc=False):
    """What a scope has used. `gpu_hours` and `usd` are in 10^-12 of their unit."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    gpu_hours: int = 0
    usd: int = 0


async def scope_totals(
    db: Database, kind: Kind, since_ms: int, names: Collection[str] | None
) -> dict[tuple[str, str], Totals]:
    """Reads what budget scopes have used since a midnight, by name and model.

    All come from one snapshot. `names=None` selects every name, and one without use is absent. A
    project is named "team/project", and a key by its id.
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


async def add_to_rollups(session: Session, records: Sequence[Record]) -> None:
    """Adds records to both tables.

    Call in the transaction that inserts `records`, and only if all of them were new.
    """
    groups: dict[_Key, list[Record]] = defaultdict(list)
    for record in records:
        groups[record.time_ms // DAY_MS, _group_fields(record)].append(record)
    usage: dict[_Key, _Sums] = {}
    scopes: dict[_Key, _Sums] = {}
    for (day, _), group in groups.items():
        sums = _sums(group)
        _add(usage, _usage_keys(group[0], day * DAY_MS), sums)
        _add(scopes, _scope_keys(group[0], day * DAY_MS), sums)
    await _merge(session, USAGE_DAYS, usage)
    await _merge(session, SCOPE_DAYS, scopes)


def _sums(records: Sequence[Record]) -> _Sums:
    prompt = completion = cached = estimated = unpriced = cost = 0
    for record in records:
        prompt += record.prompt_tokens
        completion += record.completion_tokens
        cached += record.cached_tokens
        estimated += record.estimated
        if record.cost:
            cost += record.cost
        elif record.prompt_tokens or record.completion_tokens:
            unpriced += 1
    return len(records), prompt, completion, cached, estimated, unpriced, cost


def _usage_keys(record: Record, day_ms: int) -> Iterator[_Key]:
    *names, borrowed, tags = _group_fields(record)
    for position, tag in enumerate(sorted(set(tags)) or [""]):
        yield day_ms, *names, tag, borrowed, position == 0


def _scope_keys(record: Record, day_ms: int) -> Iterator[_Key]:
    rest = (day_ms, record.model, record.unit)
    yield "org", record.org, *rest
    yield "team", record.team, *rest
    yield "key", record.key_id, *rest
    if record.project:
        yield "project", f"{record.team}/{record.project}", *rest
    for tag in set(record.tags):
        yield "tag", tag, *rest


def _add(totals: dict[_Key, _Sums], keys: Iterable[_Key], sums: _Sums) -> None:
    for key in keys:
        so_far = totals.get(key)
        totals[key] = tuple(map(add, so_far, sums)) if so_far else sums


async def _merge(session: Session, table: Table, totals: dict[_Key, _Sums]) -> None:
    # Sorted, so that writers lock rows in one order and cannot deadlock.
    rows = [key + sums[:-1] + divmod(sums[-1], HALF) for key, sums in sorted(totals.items())]
    key = ", ".join(column for column in table.columns if column not in _SUMS)
    total = {column: f"{table.name}.{column} + excluded.{column}" for column in _SUMS}
    # The carry keeps the low half small, however often a row is added to.
    total["cost_high"] += f" + ({total['cost_low']}) / {HALF}"
    total["cost_low"] = f"({total['cost_low']}) % {HALF}"
    updates = ", ".join(f"{column} = {value}" for column, value in total.items())
    await session.insert(table, rows, f"ON CONFLICT ({key}) DO UPDATE SET {updates}")
