"""Spend reports as pages need them."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import msgspec

from fairgate.admin.report_shapes import Spend, SpendRow
from fairgate.console import charts
from fairgate.console.visits import Visit
from fairgate.wire.errors import ApiError

MEASURES = {
    "gpu_hours": "GPU-hours",
    "usd": "US dollars",
    "tokens": "Tokens",
    "requests": "Requests",
}
# With more groups than this, a report by day and group is slow and its chart mostly "others".
MAX_STACKED = 50

_decode = msgspec.json.Decoder(Spend).decode


@dataclass(frozen=True)
class Days:
    first: date
    last: date  # included

    @property
    def bounds(self) -> dict[str, str]:
        return {"from": self.first.isoformat(), "to": (self.last + timedelta(days=1)).isoformat()}


@dataclass(frozen=True)
class Line:
    name: str
    label: str
    values: dict[str, Decimal | int]


@dataclass(frozen=True)
class Spending:
    totals: dict[str, Decimal | int]
    estimated: int
    measure: str
    chart: charts.Chart
    lines: list[Line]  # the largest first
    groups: int


def today() -> date:
    return datetime.now(UTC).date()


def this_month() -> Days:
    return Days(today().replace(day=1), today())


async def spending(visit: Visit, days: Days, group: str, top: int, measure: str = "") -> Spending:
    """Without a `measure`, it is the first of `MEASURES` in which anything was spent."""
    rows = await _report(visit, days, group)
    # A request can have several tags, so tags do not add up to the total.
    stacked = len(rows) <= MAX_STACKED and group != "tag"
    by_day = await _report(visit, days, f"day,{group}" if stacked else "day")
    totals = {each: sum(_value(row, each) for row in by_day) for each in MEASURES}
    measure = measure or next((each for each in MEASURES if totals[each]), "gpu_hours")
    rows.sort(key=lambda row: _value(row, measure), reverse=True)
    lines = []
    for row in rows[:top]:
        name, values = str(getattr(row, group)), {each: _value(row, each) for each in MEASURES}
        lines.append(Line(name, await _label(visit, group, name), values))
    labels = {line.name: line.label for line in lines}
    names = [str(getattr(row, group)) if stacked else "Total" for row in by_day]
    points = (
        (str(row.day), labels.get(name, name), float(_value(row, measure)))
        for name, row in zip(names, by_day, strict=True)
    )
    chart = charts.daily(points, days.first, days.last, measure)
    return Spending(totals, sum(row.estimated for row in by_day), measure, chart, lines, len(rows))


async def own_totals(visit: Visit) -> dict[str, Decimal | int]:
    """This month's, of the keys that the signed-in person owns."""
    rows = [row for row in await _report(visit, this_month(), "user") if row.user == visit.me.name]
    return {each: sum(_value(row, each) for row in rows) for each in MEASURES}


async def key_label(visit: Visit, key_id: str) -> str:
    with suppress(ApiError):  # an access token's spend has no key behind it
        key = await visit.ask("GET /keys/{key_id}", key_id=key_id)
        return f"{key.name or key.team} ({key.prefix}…)"
    return key_id


async def _label(visit: Visit, group: str, name: str) -> str:
    if group == "borrowed":
        return "Borrowed" if name == "True" else "Not borrowed"
    return await key_label(visit, name) if group == "key" else name or f"No {group}"


async def _report(visit: Visit, days: Days, groups: str) -> list[SpendRow]:
    return _decode((await visit.ask("GET /spend", group_by=groups, **days.bounds)).body).rows


def _value(row: SpendRow, measure: str) -> Decimal | int:
    if measure == "tokens":
        return row.prompt_tokens + row.completion_tokens
    value: Decimal | int = getattr(row, measure)
    return value
