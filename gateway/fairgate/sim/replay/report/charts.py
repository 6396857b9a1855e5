"""The charts of a replay. Each tenant has one colour in all of them."""

from collections.abc import Iterator
from itertools import pairwise

from fairgate.sim.replay import measures
from fairgate.sim.replay.history import History, Outcome
from fairgate.sim.replay.report.summary import by_tenant
from fairgate.sim.replay.report.svg import Chart, count_ticks, slot_ticks, wait_ticks
from fairgate.sim.replay.workload import Tenant

PERIODS = 180
WAIT_PERIODS = 60  # fewer, so that most have some arrivals
COLOURS = 8  # in the style sheet


class Charts:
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
