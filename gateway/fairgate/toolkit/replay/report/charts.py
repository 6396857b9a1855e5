"""The charts of a replay, as inline SVG. Their colours come from the page's style sheet."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import count, groupby, pairwise, takewhile
from math import ceil, floor, log10

from fairgate.toolkit.replay import history as measures
from fairgate.toolkit.replay.history import History, Outcome
from fairgate.toolkit.replay.report.summary import by_tenant
from fairgate.toolkit.replay.workload import Tenant

PERIODS = 180
WAIT_PERIODS = 60  # fewer, so that most have some arrivals
COLOURS = 8  # in the style sheet
WIDTH = 960
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 132, 12, 28
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200)
_LABEL_GAP = 14

Ticks = list[tuple[float, str]]


class Chart:
    """One chart over time. A series has a value for each of some equal parts of `seconds`."""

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


class Charts:
    """Draws the charts of one history. Each tenant has the same colour in all of them."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._seconds = max(history.end, 1.0)
        self.period = self._seconds / PERIODS
        self.wait_period = self._seconds / WAIT_PERIODS
        self._tenants = by_tenant(history)
        self.colours = {tenant: f"c{n % COLOURS}" for n, tenant in enumerate(self._tenants)}
        self._slots = {
            tenant: self._means(measures.slots(outcomes))
            for tenant, outcomes in self._tenants.items()
        }
        self._orgs = list(dict.fromkeys(tenant.org for tenant in self._tenants))

    def pool_slots(self) -> str:
        chart = self._stack(list(self._tenants), 250, steps=4)
        reserved = 0
        for org in self._orgs:
            if slots := self._history.reserved[org]:
                reserved += slots
                chart.rule(reserved, f"{'+ ' if reserved > slots else ''}{_short(org)} {slots}")
        if reserved < self._history.capacity:
            chart.rule(self._history.capacity, f"capacity {self._history.capacity}")
        return chart.render("Slots in use over time, stacked by tenant")

    def org_slots(self) -> Iterator[tuple[str, str]]:
        for org in self._orgs:
            tenants = [tenant for tenant in self._tenants if tenant.org == org]
            reserved = self._history.reserved[org]
            chart = self._stack(tenants, 130, steps=2)
            chart.rule(reserved, f"reserved {reserved}")
            yield org, chart.render(f"Slots in use by {org}, against its reservation")

    def queue(self) -> str | None:
        """None if nothing ever waited."""
        lengths = [self._means(measures.queue(outcomes)) for outcomes in self._tenants.values()]
        if not (longest := max(map(max, lengths))):
            return None
        chart = Chart(self._seconds, count_ticks(longest), 190)
        for means, colour in zip(lengths, self.colours.values(), strict=True):
            chart.line(means, colour)
        return chart.render("Requests in the gateway's queue over time, by tenant")

    def waits(self) -> str | None:
        """None if nothing was ever answered."""
        if not (every := measures.waits(self._history.outcomes)):
            return None
        chart = Chart(self._seconds, wait_ticks(every[0], every[-1]), 240, log=True)
        for tenant, outcomes in self._tenants.items():
            periods = [measures.waits(group) for group in self._by_arrival(outcomes)]
            for rank, style in ((99, "faint "), (50, "")):
                values = [measures.percentile(waits, rank) for waits in periods]
                chart.line(values, style + self.colours[tenant])
        return chart.render("Time to first token by time of arrival, by tenant")

    def _stack(self, tenants: list[Tenant], height: int, steps: int) -> Chart:
        edges = [[0.0] * PERIODS]
        for tenant in tenants:
            edges.append([sum(pair) for pair in zip(edges[-1], self._slots[tenant], strict=True)])
        ticks = slot_ticks(self._history.capacity, max(edges[-1]), steps)
        chart = Chart(self._seconds, ticks, height)
        for tenant, (lower, upper) in zip(tenants, pairwise(edges), strict=True):
            chart.band(lower, upper, self.colours[tenant])
        return chart

    def _means(self, level: measures.Level) -> list[float]:
        edges = (index * self.period for index in range(PERIODS + 1))
        return [level.area([span]) / self.period for span in pairwise(edges)]

    def _by_arrival(self, outcomes: list[Outcome]) -> list[list[Outcome]]:
        groups: list[list[Outcome]] = [[] for _ in range(WAIT_PERIODS)]
        for outcome in outcomes:
            groups[min(int(outcome.arrived / self.wait_period), WAIT_PERIODS - 1)].append(outcome)
        return groups


def _short(name: str) -> str:
    return name if len(name) <= 12 else name[:11] + "\N{HORIZONTAL ELLIPSIS}"
