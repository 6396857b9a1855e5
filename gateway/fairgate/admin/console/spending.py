"""Fetches spend reports for the pages, and lays them out as tables and daily charts."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from fairgate.admin.console.context import PageContext
from fairgate.admin.console.figures import MEASURES, key_title
from fairgate.records.accounting.pricing import PARTS_PER_UNIT
from fairgate.records.accounting.reports.totals import Line as Row
from fairgate.records.accounting.reports.totals import Report
from fairgate.records.budgets.definitions import BudgetView
from fairgate.tenancy.key_records import Key
from fairgate.wire.admin.keys import GET_KEY
from fairgate.wire.admin.reports import GET_SPEND
from fairgate.wire.errors import ApiError

MAX_SERIES = 6
OTHERS = "All others"
# With more groups than this, a report by day and group is slow and its chart mostly "others".
MAX_STACKED = 50


@dataclass(frozen=True)
class Column:
    day: date
    parts: list[float]  # one for each series

    @property
    def total(self) -> float:
        return sum(self.parts)


@dataclass(frozen=True)
class Chart:
    unit: str
    series: list[str]
    columns: list[Column]
    ticks: list[float]  # from zero to the top

    @property
    def peak(self) -> Column:
        return max(self.columns, key=lambda column: column.total)

    @property
    def total(self) -> float:
        return sum(column.total for column in self.columns)

    @property
    def headings(self) -> list[str]:
        """For a table of numbers. The blank keeps a name's own "?" from being read as a mark."""
        return [f"#{name} " for name in self.series]

    @property
    def label_step(self) -> int:
        return math.ceil(len(self.columns) / 5)


def daily(points: Iterable[tuple[str, str, float]], first: date, last: date, unit: str) -> Chart:
    """Charts points of an ISO day, a series and a value. The smallest series are merged."""
    cells = [point for point in points if point[2]]
    sizes: defaultdict[str, float] = defaultdict(float)
    for _, name, value in cells:
        sizes[name] += value
    series = names = sorted(sizes, key=lambda name: -sizes[name])
    if len(names) > MAX_SERIES:
        names = names[: MAX_SERIES - 1]
        series = [*names, OTHERS]
    days = [first + timedelta(days=offset) for offset in range((last - first).days + 1)]
    columns = {day.isoformat(): Column(day, [0.0] * len(series)) for day in days}
    for day, name, value in cells:
        columns[day].parts[names.index(name) if name in names else -1] += value
    top = max(column.total for column in columns.values())
    smallest = 1 if unit in ("requests", "tokens") else 0
    return Chart(unit, series, list(columns.values()), _ticks(top, smallest))


def _ticks(top: float, smallest: int) -> list[float]:
    if top <= 0:
        return [0, 1]
    power = 10.0 ** math.floor(math.log10(top / 4))
    step = max(smallest, next(power * m for m in (1, 2, 5, 10, 20) if power * m * 4 >= top))
    return [step * count for count in range(math.ceil(top / step) + 1)]


@dataclass(frozen=True)
class Days:
    first: date
    last: date  # included

    @property
    def bounds(self) -> dict[str, str]:
        return {"from": self.first.isoformat(), "to": (self.last + timedelta(days=1)).isoformat()}


@dataclass(frozen=True)
class Line:
    label: str
    values: dict[str, Decimal]


@dataclass(frozen=True)
class Spending:
    totals: dict[str, Decimal]
    estimated: int
    measure: str
    chart: Chart
    lines: list[Line]  # the largest first
    groups: int


def today() -> date:
    return datetime.now(UTC).date()


def this_month() -> Days:
    return Days(today().replace(day=1), today())


async def spending(
    ctx: PageContext, days: Days, group: str, top: int, measure: str = ""
) -> Spending:
    """Returns a period's totals, its chart and its `top` largest groups.

    Without a `measure`, it takes the first of `MEASURES` in which anything was spent.
    """
    rows = await _report(ctx, days, group)
    # A request can have several tags, so tags do not add up to the total.
    stacked = len(rows) <= MAX_STACKED and group != "tag"
    by_day = await _report(ctx, days, f"day,{group}" if stacked else "day")
    totals = _totals(by_day)
    measure = measure or next((each for each in MEASURES if totals[each]), "gpu_hours")
    largest = heapq.nlargest(top, rows, key=lambda row: _parts(row, measure))
    labels = await _labels(ctx, group, largest)
    lines = [Line(labels[row.group], _totals([row])) for row in largest]
    names = [
        labels.get(row.group[1:], _path(row.group[1:])) if stacked else "Total" for row in by_day
    ]
    points = (
        (row.group[0], name, float(_total([row], measure)))
        for name, row in zip(names, by_day, strict=True)
    )
    chart = daily(points, days.first, days.last, measure)
    return Spending(totals, sum(row.estimated for row in by_day), measure, chart, lines, len(rows))


async def own_totals(ctx: PageContext) -> dict[str, Decimal]:
    """Returns this month's totals of the keys that the signed-in person owns."""
    rows = await _report(ctx, this_month(), "user")
    return _totals([row for row in rows if row.group == (ctx.me.name,)])


async def key_label(ctx: PageContext, key_id: str) -> str:
    with suppress(ApiError):  # a key that has moved to another team leaves its spend behind
        key: Key = await ctx.call(GET_KEY, key_id=key_id)
        return f"{key.name or key.team} ({key.prefix}…)" if key.has_secret else key_title(key)
    return key_id


async def key_labels(ctx: PageContext, budgets: Iterable[BudgetView]) -> dict[str, str]:
    return {b.name: await key_label(ctx, b.name) for b in budgets if b.kind == "key"}


async def _labels(ctx: PageContext, group: str, rows: list[Row]) -> dict[tuple[str, ...], str]:
    """Returns a label for each row's group. No two are alike, or the chart would merge them."""
    labels = {row.group: await _label(ctx, group, _path(row.group)) for row in rows}
    uses = Counter(labels.values())
    return {
        cells: label if uses[label] == 1 else f"{label} {_path(cells)}"
        for cells, label in labels.items()
    }


def _path(cells: tuple[str, ...]) -> str:
    """Returns a group's name. A project comes with its team, and is written team/project."""
    return "/".join(filter(None, reversed(cells)))


async def _label(ctx: PageContext, group: str, name: str) -> str:
    if group == "borrowed":
        return "Borrowed" if name == "true" else "Not borrowed"
    return await key_label(ctx, name) if group == "key" else name or f"No {group}"


async def _report(ctx: PageContext, days: Days, groups: str) -> list[Row]:
    report: Report = await ctx.call(GET_SPEND, group_by=groups, **days.bounds)
    return report.rows


def _totals(rows: list[Row]) -> dict[str, Decimal]:
    return {measure: _total(rows, measure) for measure in MEASURES}


def _total(rows: list[Row], measure: str) -> Decimal:
    parts = Decimal(sum(_parts(row, measure) for row in rows))
    return parts / PARTS_PER_UNIT if measure in ("gpu_hours", "usd") else parts


def _parts(row: Row, measure: str) -> int:
    if measure == "tokens":
        return row.prompt_tokens + row.completion_tokens
    parts: int = getattr(row, measure)
    return parts
