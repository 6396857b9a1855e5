"""Assembly: the parts are opened in order and closed in reverse."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from time import time

from fairgate.accounting.ledger import Ledger
from fairgate.accounting.shares import load_share_usage
from fairgate.admin.backend import Backend
from fairgate.admin.routes import add_admin_routes
from fairgate.admission.leases import Admission
from fairgate.admission.local import LocalAdmission
from fairgate.config.schema import Config
from fairgate.config.secrets import read_secret
from fairgate.inference.catalog import Catalog
from fairgate.inference.pipeline import Pipeline
from fairgate.inference.routes import add_inference_routes
from fairgate.server import monitoring
from fairgate.store import Database, open_database
from fairgate.telemetry.metrics import Metrics
from fairgate.tenancy.authenticator import Authenticator
from fairgate.tenancy.keys import Keys
from fairgate.tenancy.tenants import ensure_tenants
from fairgate.upstreams.health import watch_health
from fairgate.upstreams.routing import Route, build_routes
from fairgate.web.app import create_app
from fairgate.web.listener import Listener

# After the drain: time for the error events of what was cut short to reach their clients.
LAST_WORDS_SECONDS = 1.0

log = logging.getLogger("fairgate")


@dataclass(frozen=True)
class Gateway:
    url: str
    keys: Keys


@asynccontextmanager
async def run_gateway(config: Config) -> AsyncIterator[Gateway]:
    """Serves for as long as the block lasts, then drains."""
    async with AsyncExitStack() as stack:
        listener = Listener(config.listen, config.tls)
        stack.push_async_callback(listener.close)
        db = await open_database(config.store, config.state_dir)
        stack.push_async_callback(db.close)
        await ensure_tenants(db, config.org)
        ledger = await stack.enter_async_context(_ledger(config, db))
        past = await load_share_usage(db, half_life=config.fairshare.half_life, now=time())
        admission = LocalAdmission(config, past)
        routes = await stack.enter_async_context(_upstreams(config, admission))

        keys = Keys(db)
        authenticator = Authenticator(
            keys,
            master_key=read_secret(config.master_key_file),
            cache_ttl=config.key_cache_ttl,
            failures_per_minute=config.auth_failures_per_minute,
        )
        stack.push_async_callback(authenticator.close)
        metrics = Metrics()
        monitoring.sample_pools(metrics, admission)
        monitoring.sample_upstreams(metrics, routes)
        monitoring.sample_ledger(metrics, ledger)
        catalog = Catalog(config, routes)
        pipeline = Pipeline(config, authenticator, catalog, admission, ledger, metrics)

        app = create_app("fairgate", config.limits)
        add_inference_routes(app, pipeline, catalog, authenticator)
        backend = Backend(lambda: config, db, ledger, admission, authenticator, keys)
        add_admin_routes(app, backend)
        token = read_secret(config.metrics_token_file) if config.metrics_token_file else None
        monitoring.add_monitoring_routes(app, metrics, ledger, authenticator, token)

        await listener.start(app)
        stack.push_async_callback(_drain, listener, pipeline, config.limits.drain_timeout)
        # What exists by now lives for good, and the collector need not walk it again.
        gc.collect()
        gc.freeze()
        yield Gateway(listener.url, keys)


async def _drain(listener: Listener, pipeline: Pipeline, timeout: float) -> None:
    try:
        if not await listener.drain(timeout):
            log.warning("ending the requests that outlasted drain_timeout (%g s)", timeout)
    finally:
        pipeline.cut_short()
        await listener.drain(LAST_WORDS_SECONDS)
        await listener.close()


@asynccontextmanager
async def _ledger(config: Config, db: Database) -> AsyncIterator[Ledger]:
    ledger = Ledger(
        db,
        journal_dir=None if config.store.kind == "memory" else config.state_dir / "journal",
        settings=config.store,
        half_life=config.fairshare.half_life,
    )
    await ledger.start()
    try:
        yield ledger
    finally:
        await ledger.close()


@asynccontextmanager
async def _upstreams(config: Config, admission: Admission) -> AsyncIterator[dict[str, Route]]:
    routes = build_routes(config)
    upstreams = [upstream for route in routes.values() for upstream in route.values()]
    checks = asyncio.create_task(watch_health(upstreams, config.health, admission.set_health))
    try:
        yield routes
    finally:
        checks.cancel()
        with suppress(asyncio.CancelledError):
            await checks
        for upstream in upstreams:
            upstream.server.origin.close()
