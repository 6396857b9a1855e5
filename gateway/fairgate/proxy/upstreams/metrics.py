"""Parses the few figures of vLLM's /metrics page that the gateway and its probes use."""

import math
import re
from dataclasses import dataclass

from fairgate.admission.fairshare.messages import Gauges

_SAMPLE = re.compile(r"^vllm:(\w+)(?:\{(.*)\})? (\S+)(?: \d+)?$", re.MULTILINE)
_LABEL = re.compile(r'\b(\w+)="([^"]*)"')

_Samples = dict[str, list[tuple[str, float]]]  # by name: each series' labels and value


@dataclass(frozen=True, kw_only=True)
class EngineMetrics:
    running: int
    waiting: int
    kv_usage: float = 0.0  # of the fullest replica, from 0 to 1
    preemptions: int = 0
    finished: int = 0
    cache_queries: int = 0  # both in tokens
    cache_hits: int = 0
    replicas: int = 1  # data-parallel schedulers behind the one address
    by_rank: tuple[Gauges, ...] = ()
    block_size: int | None = None
    prefix_caching: bool | None = None

    @property
    def present(self) -> int:
        return self.running + self.waiting


def parse_metrics(page: str) -> EngineMetrics | None:
    """Returns the page's figures, or None if it lacks vLLM's queue gauges."""
    samples = _samples(page)
    if not {"num_requests_running", "num_requests_waiting"} <= samples.keys():
        return None

    def total(name: str) -> int:
        series = samples.get(name, ())
        return int(sum(value for labels, value in series if '_reason="abort"' not in labels))

    ranks = sorted({_rank(labels) for labels, _ in samples["num_requests_running"]})

    def by_rank(name: str, having: str = "") -> list[int]:
        counts = dict.fromkeys(ranks, 0)
        for labels, value in samples.get(name, ()):
            if having in labels and _rank(labels) in counts:
                counts[_rank(labels)] += int(value)
        return list(counts.values())

    if "num_requests_waiting_by_reason" in samples:
        waiting = by_rank("num_requests_waiting_by_reason", 'reason="capacity"')
    else:
        waiting = by_rank("num_requests_waiting")
    usage = samples.get("kv_cache_usage_perc") or samples.get("gpu_cache_usage_perc", [])
    cache = dict(_LABEL.findall(samples.get("cache_config_info", [("", 0.0)])[0][0]))
    block_size = cache.get("block_size", "")
    return EngineMetrics(
        running=total("num_requests_running"),
        waiting=total("num_requests_waiting"),
        kv_usage=max((value for _, value in usage), default=0.0),
        preemptions=total("num_preemptions_total"),
        finished=total("request_success_total"),
        cache_queries=total("prefix_cache_queries_total"),
        cache_hits=total("prefix_cache_hits_total"),
        replicas=len(ranks),
        by_rank=tuple(map(Gauges, waiting, by_rank("num_preemptions_total"))),
        block_size=int(block_size) if re.fullmatch("[1-9][0-9]{0,4}", block_size) else None,
        prefix_caching={"True": True, "False": False}.get(cache.get("enable_prefix_caching", "")),
    )


def _rank(labels: str) -> int:
    found = re.search(r'\bengine="(\d{1,9})"', labels)
    return int(found[1]) if found else 0


def _samples(page: str) -> _Samples:
    samples: _Samples = {}
    for name, labels, text in _SAMPLE.findall(page):
        try:
            value = float(text)
        except ValueError:
            continue
        if math.isfinite(value) and 0 <= value < 2**63:
            samples.setdefault(name, []).append((labels, value))
    return samples
