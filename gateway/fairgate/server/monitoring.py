"""The health routes, `/metrics`, and the metrics that are read from live state at each scrape."""

import asyncio
from collections.abc import Awaitable, Callable
from math import inf

from sanic import HTTPResponse, Request

from fairgate.accounting.ledger import Ledger
from fairgate.admission.leases import Admission
from fairgate.fairshare.messages import OrgState
from fairgate.telemetry.metrics import CONTENT_TYPE, Metrics, always
from fairgate.upstreams.roster import UpstreamState
from fairgate.web.app import App
from fairgate.web.responses import document, json_response
from fairgate.wire.errors import ApiError


def add_monitoring_routes(
    app: App,
    render: Callable[[], Awaitable[bytes]],
    trouble: Callable[[], ApiError | None],
    sharing: Callable[[], dict[str, object]],
) -> None:
    @app.route("/healthz", methods=["GET", "HEAD"], ignore_body=True)
    async def healthz(request: Request) -> HTTPResponse:
        if error := trouble():
            return json_response(sharing() | {"status": error.code}, 503)
        return json_response({"status": "ok"} | sharing())

    @app.route("/livez", methods=["GET", "HEAD"], ignore_body=True)
    async def livez(request: Request) -> HTTPResponse:
        return json_response({"status": "ok"})

    @app.route("/readyz", methods=["GET", "HEAD"], ignore_body=True)
    async def readyz(request: Request) -> HTTPResponse:
        if app.ctx.draining:
            return json_response({"status": "draining"}, 503)
        if error := trouble():
            return json_response({"status": error.code}, 503)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def scrape(request: Request) -> HTTPResponse:
        return document(await render(), CONTENT_TYPE)


def sample_pools(metrics: Metrics, admission: Admission, alone: Callable[[], bool]) -> None:
    """A replica shows the whole pool. While it is `alone` it shows its part, and parts add up."""

    def gauge(
        name: str, text: str, read: Callable[[OrgState], float | None], adds: bool = True
    ) -> None:
        metrics.sampled(
            name,
            text,
            "pool org",
            lambda: (
                ((pool.pool, org.org), value)
                for pool in admission.pools()
                for org in pool.orgs
                if (value := read(org)) is not None
            ),
            alone if adds else None,
        )

    gauge("reserved", "Slots guaranteed.", lambda org: org.reserved)
    gauge("inflight", "Slots held.", lambda org: org.inflight)
    gauge("inflight_borrowing", "Slots held beyond the reservation.", lambda org: org.borrowing)
    gauge(
        "borrowed_fraction",
        "The part of the slots held that is borrowed.",
        lambda org: org.borrowing / (org.inflight or 1),
        adds=False,
    )
    gauge(
        "inflight_paused",
        "Slots held whose sequences the engine has paused.",
        lambda org: org.paused,
        adds=False,
    )
    gauge(
        "step_time_fraction",
        "Its part of the engines' recent step time.",
        lambda org: org.step_time_part,
        adds=False,
    )
    gauge("kv_fraction", "Its part of the engines' KV blocks.", lambda org: org.kv_part, adds=False)
    gauge("queue_length", "Requests waiting in the gateway.", lambda org: org.queued)
    gauge("fairshare_usage", "Decayed usage.", lambda org: org.usage, adds=False)
    gauge(
        "fairshare_level",
        "Share over usage; above 1 is under-served.",
        lambda org: inf if org.level_fairshare is None else org.level_fairshare,
        adds=False,
    )
    metrics.sampled(
        "capacity",
        "Slots on healthy upstreams.",
        "pool",
        lambda: (((pool.pool,), pool.capacity) for pool in admission.pools()),
        alone,
    )
    metrics.sampled(
        "queue_bytes",
        "Size of the waiting requests.",
        "pool",
        lambda: (((pool.pool,), pool.queued_bytes) for pool in admission.pools()),
        alone,
    )


def sample_upstreams(metrics: Metrics, states: Callable[[], list[UpstreamState]]) -> None:
    def gauge(name: str, text: str, read: Callable[[UpstreamState], float], adds: bool) -> None:
        metrics.sampled(
            name,
            text,
            "model upstream",
            # By label, as an upstream that has left may share its name with its successor.
            lambda: {(each.model, each.name): read(each) for each in reversed(states())}.items(),
            always if adds else None,
        )

    gauge(
        "upstream_healthy",
        "1 while it passes its health check.",
        lambda each: each.healthy,
        adds=False,
    )
    gauge("upstream_inflight", "Sequences sent to it.", lambda each: each.inflight, adds=True)


def sample_tasks(metrics: Metrics) -> None:
    text = "Tasks on the event loop."
    metrics.sampled("tasks", text, "", lambda: [((), len(asyncio.all_tasks()))], always)


def sample_ledger(metrics: Metrics, ledger: Ledger) -> None:
    def sample(name: str, text: str, read: Callable[[], float]) -> None:
        metrics.sampled(f"accounting_{name}", text, "", lambda: [((), read())], always)

    sample("queue_length", "Records not yet in the store.", lambda: ledger.stats().queued)
    sample("written_total", "Records stored.", lambda: ledger.stats().written)
    sample("failed_total", "Records that could not be stored.", lambda: ledger.stats().failed)
    sample("dropped_total", "Records lost for lack of room.", lambda: ledger.stats().dropped)
