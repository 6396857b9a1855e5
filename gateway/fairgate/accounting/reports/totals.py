"""Adds up the usage of a period."""

from collections.abc import Callable, Iterable, Mapping
from operator import add, attrgetter, call
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fairgate.accounting.days import DAY_MS, ceiling_ms, date_of, day_of
from fairgate.accounting.reports import sources
from fairgate.accounting.reports.query import Query
from fairgate.accounting.reports.visibility import Visibility, restriction
from fairgate.accounting.retention import horizon_ms
from fairgate.accounting.rollups import money
from fairgate.store import Database
from fairgate.store.database import Row
from fairgate.wire.errors import invalid

MAX_ROWS = 50_000

# For each group, the numbers of its `Line`.
_Totals = dict[tuple[Any, ...], tuple[int, ...]]

_LABELS: dict[str, Callable[[Any], str]] = {
    "day": date_of,
    "borrowed": lambda flag: "true" if flag else "false",
}


class Line(Struct, frozen=True, gc=False):
    """One group's totals. `gpu_hours` and `usd` are in 10^-12 of their unit."""

    group: tuple[str, ...]
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    gpu_hours: int
    usd: int
    estimated: int


class Report(Struct, frozen=True):
    query: Query
    rows: list[Line]


async def spend(db: Database, query: Query, visible: Visibility | None = None) -> Report:
    """Users appear by id; see `with_user_names`. With `visible=None` nothing is hidden."""
    start, end = ceiling_ms(query.start), ceiling_ms(query.end)
    first_midnight = min(day_of(start + DAY_MS - 1), end)
    last_midnight = max(day_of(end), first_midnight)
    condition, arguments = restriction(visible)
    totals: _Totals = {}
    for source, since, until in [
        (sources.from_records, start, first_midnight),
        (sources.from_rollups, first_midnight, last_midnight),
        (sources.from_records, last_midnight, end),
    ]:
        if since < until:
            sql = f"{source(query.group_by, condition)} LIMIT {MAX_ROWS + 1}"
            _add(totals, await db.scan(sql, since, until, *arguments), len(query.group_by))
    # Last, so that it also catches a day that was pruned while it was being read.
    await _require_records(db, {"from": start, "to": end})
    return _sorted(query, _lines(query, totals))


def user_ids(report: Report) -> set[str]:
    """Whose names `with_user_names` needs."""
    if "user" not in report.query.group_by:
        return set()
    position = report.query.group_by.index("user")
    return {line.group[position] for line in report.rows} - {""}


def with_user_names(report: Report, names: Mapping[str, str]) -> Report:
    """Someone who has no name, such as a deleted user, stays under their id."""

    def named(line: Line) -> Line:
        cells = zip(report.query.group_by, line.group, strict=True)
        group = (names.get(cell, cell) if name == "user" else cell for name, cell in cells)
        return replace(line, group=tuple(group))

    if "user" not in report.query.group_by:
        return report
    return _sorted(report.query, map(named, report.rows))


def _add(totals: _Totals, rows: Iterable[Row], width: int) -> None:
    for row in rows:
        requests, estimated, prompt, completion, cached = map(int, row[width:-4])
        group = tuple(row[:width])
        sums = (requests, prompt, completion, cached, *money(row[-4:]), estimated)
        totals[group] = tuple(map(add, totals[group], sums)) if group in totals else sums
    if len(totals) > MAX_ROWS:
        raise invalid(
            "group_by",
            f"This report has more than {MAX_ROWS} rows. Use fewer groups or a shorter period.",
        )


async def _require_records(db: Database, bounds: Mapping[str, int]) -> None:
    inside_a_day = {param: moment for param, moment in bounds.items() if moment % DAY_MS}
    horizon = await horizon_ms(db) if inside_a_day else 0
    for param, moment in inside_a_day.items():
        if 0 <= moment < horizon:
            raise invalid(
                param,
                f"Usage before {date_of(horizon)} is kept only as totals for whole days (UTC)."
                f" Give '{param}' as a date with no time, such as {date_of(moment)}.",
            )


def _lines(query: Query, totals: _Totals) -> Iterable[Line]:
    labellers = [_LABELS.get(name, str) for name in query.group_by]
    return (Line(tuple(map(call, labellers, group)), *sums) for group, sums in totals.items())


def _sorted(query: Query, lines: Iterable[Line]) -> Report:
    # Sorted here, since the order of text in SQL depends on the database and its locale.
    return Report(query, sorted(lines, key=attrgetter("group")))
