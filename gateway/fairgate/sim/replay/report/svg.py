"""A chart over time, as inline SVG. Its colours come from the page's style sheet."""

from collections.abc import Sequence
from html import escape
from itertools import count, groupby, takewhile
from math import ceil, floor, log10

WIDTH = 960
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 132, 12, 28
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200)
_LABEL_GAP = 14

Ticks = list[tuple[float, str]]


class Chart:
    """A series has one value for each of some equal periods that make up `seconds`."""

    def __init__(self, seconds: float, ticks: Ticks, height: int, *, log: bool = False) -> None:
        self._seconds = seconds
        self._height = height
        self._scale = log10 if log else float
        self._low, self._high = ticks[0][0], ticks[-1][0]
        self._rules: list[float] = []
        self._parts = [*map(self._grid_line, ticks), *map(self._time_tick, _time_ticks(seconds))]

    def band(self, lower: Sequence[float], upper: Sequence[float], style: str) -> None:
        outline = self._steps(upper) + self._steps(lower)[::-1]
        self._parts.append(f'<polygon class="{style}" points="{" ".join(outline)}"/>')

    def line(self, values: Sequence[float | None], style: str) -> None:
        """It breaks where there is no value. A value on its own shows as a dot."""
        period = self._seconds / len(values)
        points = [
            None if value is None else self._point((index + 0.5) * period, value)
            for index, value in enumerate(values)
        ]
        runs = (list(filter(None, run)) for present, run in groupby(points, bool) if present)
        path = "".join(f"M{run[0]}L{' '.join(run[1:] or run)}" for run in runs)
        self._parts.append(f'<path class="line {style}" d="{path}"/>')

    def rule(self, value: float, label: str) -> None:
        """A dashed line across. Add them from the bottom up, so that their labels can dodge."""
        y, right = self._y(value), WIDTH - _RIGHT
        self._rules.append(min([y, *(other - _LABEL_GAP for other in self._rules)]))
        self._parts.append(f'<path class="rule" d="M{_LEFT},{y:.1f}H{right + 4}"/>')
        self._parts.append(_text(right + 8, self._rules[-1] + 4, label, "label"))

    def render(self, description: str) -> str:
        size = f'viewBox="0 0 {WIDTH} {self._height}"'
        parts = "\n".join(self._parts)
        return f'<svg {size} role="img" aria-label="{escape(description)}">\n{parts}\n</svg>'

    def _grid_line(self, tick: tuple[float, str]) -> str:
        y = self._y(tick[0])
        line = f'<path class="grid" d="M{_LEFT},{y:.1f}H{WIDTH - _RIGHT}"/>'
        return line + _text(_LEFT - 8, y + 4, tick[1], "end")

    def _time_tick(self, tick: tuple[float, str]) -> str:
        return _text(self._x(tick[0]), self._height - 8, tick[1], "middle")

    def _steps(self, values: Sequence[float]) -> list[str]:
        period = self._seconds / len(values)
        return [
            self._point((index + edge) * period, value)
            for index, value in enumerate(values)
            for edge in (0, 1)
        ]

    def _point(self, time: float, value: float) -> str:
        return f"{self._x(time):.1f},{self._y(value):.1f}"

    def _x(self, time: float) -> float:
        return _LEFT + (WIDTH - _LEFT - _RIGHT) * time / self._seconds

    def _y(self, value: float) -> float:
        low, high, at = map(self._scale, (self._low, self._high, max(value, self._low)))
        return _TOP + (self._height - _TOP - _BOTTOM) * (high - at) / (high - low)


def count_ticks(most: float) -> Ticks:
    """Round whole numbers from 0 to at least `most`."""
    most = max(round(most, 6), 1)
    sizes = (digit * 10**power for power in count() for digit in (1, 2, 4, 5))
    step = next(size for size in sizes if size * 4 >= most)
    return [(n * step, f"{n * step:,}") for n in range(ceil(most / step) + 1)]


def slot_ticks(capacity: int, most: float, steps: int) -> Ticks:
    """Even steps up to the capacity, and on if `most` is above it."""
    marks = {round(capacity * n / steps) for n in range(steps + 1)}
    marks.add(max(capacity, ceil(round(most, 6))))
    return [(mark, f"{mark:,}") for mark in sorted(marks)]


def wait_ticks(least: float, most: float) -> Ticks:
    """Powers of ten, in seconds."""
    low = floor(log10(max(least, 0.001)))
    powers = range(low, max(ceil(log10(max(most, 0.001))), low + 1) + 1)
    return [(10.0**power, f"{10.0**power:g} s") for power in powers]


def _time_ticks(seconds: float) -> Ticks:
    days = 86_400 * ceil(seconds / 8 / 86_400)
    step = next((step for step in _TIME_STEPS if step * 8 >= seconds), days)
    units = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))
    size, unit = next(each for each in units if step >= each[0])
    times = takewhile(lambda time: time <= seconds, count(0, step))
    return [(time, f"{time // size} {unit}") for time in times]


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{escape(text)}</text>'
