"""The metrics that requests update as they pass."""

from fairgate.telemetry.metrics import Metrics
from fairgate.wire.errors import ApiError

_OVERHEAD = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1)
_DURATION = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_PER_TOKEN = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)


class Instruments:
    def __init__(self, metrics: Metrics) -> None:
        tenant = "org team model"
        self.requests = metrics.counter("requests_total", "Recorded requests.", f"{tenant} status")
        self.tokens = metrics.counter(
            "tokens_total", "Tokens charged. Prompt tokens include cached ones.", f"{tenant} kind"
        )
        self.cost = {
            "gpu_hours": metrics.counter("gpu_hours_total", "GPU-hours charged.", tenant),
            "usd": metrics.counter("usd_total", "US dollars charged.", tenant),
        }
        self.estimated = metrics.counter(
            "usage_estimated_total", "Requests charged from an estimate.", tenant
        )
        self.denied = metrics.counter(
            "denied_total", "Requests refused before they reached an upstream.", "reason"
        )
        self.retries = metrics.counter(
            "upstream_retries_total", "Failed attempts that were tried again.", "model upstream"
        )
        self.fallbacks = metrics.counter(
            "fallbacks_total", "Requests sent to another model than was asked for.", "from to"
        )
        self.reclaims = metrics.counter(
            "reclaims_total", "Borrowers' calls closed for an owner.", "pool org outcome"
        )
        self.queue_wait = metrics.histogram(
            "queue_wait_seconds", "Time waited for a grant.", "pool org", (0, *_DURATION)
        )
        self.overhead = metrics.histogram(
            "overhead_seconds",
            "Time before the upstream call, less queueing.",
            "",
            _OVERHEAD,
        )
        self.upstream = metrics.histogram(
            "upstream_seconds", "From the last upstream call to the end.", "model", _DURATION
        )
        self.first_token = metrics.histogram(
            "time_to_first_token_seconds", "Until a stream's first content.", "model", _DURATION
        )
        self.per_token = metrics.histogram(
            "time_per_output_token_seconds", "A stream's mean, from then on.", "model", _PER_TOKEN
        )
        self.calls = metrics.counter("calls_total", "Requests that an upstream answered.", "")
        self.limited = metrics.counter("rate_limited_total", "Requests refused with 429.", "")
        self.calls[()] = self.limited[()] = 0
        dollars = self.cost["usd"].values()
        metrics.sampled("cost_usd_total", "All dollars charged.", "", lambda: [((), sum(dollars))])

    def count_refusal(self, error: ApiError) -> None:
        self.denied[("guardrail" if error.code == "guardrail_violation" else error.code,)] += 1
        self.limited[()] += error.status == 429
