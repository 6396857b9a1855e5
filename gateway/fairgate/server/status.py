"""`/status`, a summary of the metrics for people, and the metrics of each provider."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator

from prometheus_client.parser import text_string_to_metric_families
from sanic import HTTPResponse, Request

from fairgate.telemetry.metrics import Labels, Metrics
from fairgate.upstreams.roster import Roster
from fairgate.upstreams.track import Track
from fairgate.web.app import App
from fairgate.web.responses import json_response
from fairgate.wire.json import Object

_OF_A_PROVIDER: dict[str, tuple[str, Callable[[Track], float]]] = {
    "calls_total": ("Calls to an upstream that have ended.", lambda track: track.calls),
    "errors_total": ("Calls that failed through its fault.", lambda track: track.errors),
    "skipped_total": ("Requests that its open breaker turned away.", lambda track: track.skipped),
    "latency_seconds_total": ("The time that those calls took.", lambda track: track.seconds),
    "breaker_open": ("1 until a trial has succeeded.", lambda track: bool(track.shut)),
}
_TOTALS = {
    "calls": "requests_total",
    "fallbacks": "fallbacks_total",
    "coalesced": "coalesced_total",
    "upstream_flights": "upstream_flights_total",
}
_CACHE = ("hits", "misses", "evictions", "expired", "remote_hits", "remote_errors")
_SUMMED = (*_TOTALS.values(), "tokens_total", "usd_total", "gpu_hours_total", "cache_", "provider_")
_PREFIXES = tuple(f"fairgate_{name}" for name in _SUMMED)


def add_status(
    app: App, metrics: Metrics, roster: Roster, render: Callable[[], Awaitable[bytes]]
) -> None:
    def sample(name: str, text: str, read: Callable[[Track], float]) -> None:
        def samples() -> Iterator[tuple[Labels, float]]:
            tracks = {(model, each.name): each.track for model, each in roster.upstreams()}
            return ((labels, read(track)) for labels, track in tracks.items())

        metrics.sampled(f"provider_{name}", text, "model provider", samples)

    for name, (text, read) in _OF_A_PROVIDER.items():
        sample(name, text, read)

    @app.get("/status")
    async def status(request: Request) -> HTTPResponse:
        # From what `/metrics` says, so that it covers the same workers.
        return json_response(_summary((await render()).decode()))


def _summary(exposition: str) -> Object:
    wanted = "".join(line + "\n" for line in exposition.split("\n") if line.startswith(_PREFIXES))
    sums: dict[str, float] = defaultdict(float)
    providers: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            name, labels = sample.name.removeprefix("fairgate_"), sample.labels
            if "provider" in labels:
                providers[labels["model"], labels["provider"]][name] = sample.value
            elif labels.get("kind") != "cached":
                sums[name] += sample.value
    cache = {name: int(sums[f"cache_{name}_total"]) for name in _CACHE}
    return {
        **{name: int(sums[metric]) for name, metric in _TOTALS.items()},
        "tokens": int(sums["tokens_total"]),
        "cost_usd": round(sums["usd_total"], 9),
        "gpu_hours": round(sums["gpu_hours_total"], 9),
        "cache": cache | {"entries": int(sums["cache_entries"])},
        "providers": [_provider(*labels, values) for labels, values in providers.items()],
    }


def _provider(model: str, name: str, values: dict[str, float]) -> Object:
    counts = {n: int(values[f"provider_{n}_total"]) for n in ("calls", "errors", "skipped")}
    seconds = values["provider_latency_seconds_total"] / (counts["calls"] or 1)
    return {
        "model": model,
        "name": name,
        **counts,
        "avg_latency_ms": round(1000 * seconds, 1),
        "breaker": "open" if values.get("provider_breaker_open") else "closed",
    }
