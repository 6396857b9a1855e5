"""Periodic health checks, one per server."""

import asyncio
import logging
from collections.abc import Callable, Iterable

import httpx

from fairgate.config.schema import Health
from fairgate.upstreams.upstream import Upstream

OnChange = Callable[[str, bool], None]  # the engine, and whether it is now healthy

log = logging.getLogger("fairgate")


async def watch_health(upstreams: Iterable[Upstream], settings: Health, tell: OnChange) -> None:
    """Runs until it is cancelled."""
    one_per_server = {upstream.server: upstream for upstream in upstreams}
    async with asyncio.TaskGroup() as group:
        for upstream in one_per_server.values():
            group.create_task(_watch(upstream, settings, tell))


async def _watch(upstream: Upstream, settings: Health, tell: OnChange) -> None:
    path = settings.path or ("/health" if upstream.is_vllm else "/v1/models")
    was_slow = False
    while True:
        try:
            async with asyncio.timeout(settings.timeout):
                status, _ = await upstream.get(path)
        except TimeoutError:
            # An engine under load misses a check now and then; two in a row is an outage.
            if was_slow:
                _mark(upstream, f"{path} did not answer within {settings.timeout:g} s", tell)
            was_slow = True
        except httpx.HTTPError as error:
            _mark(upstream, str(error), tell)
        else:
            was_slow = False
            _mark(upstream, None if 200 <= status < 300 else f"{path} answered {status}", tell)
        await asyncio.sleep(settings.interval)


def _mark(upstream: Upstream, problem: str | None, tell: OnChange) -> None:
    server = upstream.server
    if server.healthy == (problem is None):
        return
    server.healthy = problem is None
    if server.healthy:
        log.info("upstream %s (%s) is up", upstream.name, server.url)
    else:
        log.warning("upstream %s (%s) is down: %s", upstream.name, server.url, problem)
    tell(server.engine, server.healthy)
