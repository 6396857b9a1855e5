"""Daily columns, laid out for SVG. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta

MAX_SERIES = 6
OTHERS = "All others"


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
    """Each point is an ISO day, a series and a value. The smallest series are merged."""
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
