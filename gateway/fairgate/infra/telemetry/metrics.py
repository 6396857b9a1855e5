"""Prometheus metrics that cost a dictionary update.

prometheus-client's own metrics take a lock and look their labels up on every use, and a request
updates many. So values are plain numbers here, and the library only renders them.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from msgspec import Struct
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OF_EACH_PROCESS = ("process_resident_memory_bytes", "process_virtual_memory_bytes")

Labels = tuple[object, ...]
Samples = Callable[[], Iterable[tuple[Labels, float]]]


def always() -> bool:
    return True


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts: dict[Labels, list[int]] = defaultdict(lambda: [0] * (len(bounds) + 1))
        self.sums: dict[Labels, float] = defaultdict(float)

    def observe(self, labels: Labels, value: float) -> None:
        self.counts[labels][bisect_left(self.bounds, value)] += 1
        self.sums[labels] += value


class Family(Struct):
    """One metric of one process, in a form that can be sent to another."""

    name: str
    text: str
    kind: str
    summed: bool
    samples: list[tuple[str, dict[str, str], float]]


class Metrics(Collector):
    """A process's metrics, each named with the prefix `fairgate_`.

    Label values must come from the configuration or the store, never from a request.
    """

    def __init__(self) -> None:
        self._families: list[Callable[[], Metric]] = []
        self._summed = dict.fromkeys(_OF_EACH_PROCESS, always)
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def counter(self, name: str, text: str, labels: str) -> dict[Labels, float]:
        """Returns the values by label, to add to. `labels` are names with spaces between."""
        values: dict[Labels, float] = defaultdict(float)
        self.sampled(name, text, labels, values.items)
        return values

    def sampled(
        self,
        name: str,
        text: str,
        labels: str,
        samples: Samples,
        summed: Callable[[], bool] | None = None,
    ) -> None:
        """Adds a metric that is read at each scrape: a counter if its name says so, else a gauge.

        Workers show the sum of a counter and the highest of a gauge, unless `summed` decides.
        """
        if summed is not None:
            self._summed[f"fairgate_{name}".removesuffix("_total")] = summed
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily

        def family() -> Metric:
            metric = kind(f"fairgate_{name}", text, labels=labels.split())
            for values, value in samples():
                metric.add_metric([str(label) for label in values], value)
            return metric

        self._families.append(family)

    def histogram(self, name: str, text: str, labels: str, bounds: Sequence[float]) -> Histogram:
        histogram = Histogram(bounds)
        edges = [*(str(float(bound)) for bound in bounds), "+Inf"]

        def family() -> Metric:
            metric = HistogramMetricFamily(f"fairgate_{name}", text, labels=labels.split())
            for values, counts in histogram.counts.items():
                buckets = list(zip(edges, accumulate(counts), strict=True))
                metric.add_metric([str(label) for label in values], buckets, histogram.sums[values])
            return metric

        self._families.append(family)
        return histogram

    def collect(self) -> Iterator[Metric]:
        return (family() for family in self._families)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def snapshot(self) -> list[Family]:
        summed = {name: applies() for name, applies in self._summed.items()}
        return [
            Family(
                metric.name,
                metric.documentation,
                metric.type,
                summed.get(metric.name, metric.type != "gauge"),
                [(sample.name, sample.labels, float(sample.value)) for sample in metric.samples],
            )
            for metric in self._registry.collect()
        ]


def combine(*snapshots: list[Family]) -> list[Family]:
    """Merges the workers' snapshots: the sum of what is `summed`, and the highest of the rest."""
    by_name: dict[str, list[Family]] = defaultdict(list)
    for snapshot in snapshots:
        for family in snapshot:
            by_name[family.name].append(family)
    combined = []
    for families in by_name.values():
        values: dict[tuple[str, tuple[tuple[str, str], ...]], list[float]] = defaultdict(list)
        for family in families:
            for name, labels, value in family.samples:
                values[name, tuple(labels.items())].append(value)
        first, summed = families[0], all(family.summed for family in families)
        samples = [
            (name, dict(labels), sum(each) if summed else max(each))
            for (name, labels), each in values.items()
        ]
        combined.append(Family(first.name, first.text, first.kind, summed, samples))
    return combined


def render(families: list[Family]) -> bytes:
    """Writes a snapshot in Prometheus's text format."""

    class Fixed(Collector):
        def collect(self) -> Iterator[Metric]:
            for family in families:
                metric = Metric(family.name, family.text, family.kind)
                for sample in family.samples:
                    metric.add_sample(*sample)
                yield metric

    return generate_latest(Fixed())
