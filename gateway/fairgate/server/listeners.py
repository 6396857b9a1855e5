"""The clients' listener and the operators', and the order in which they stop."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from sanic import Request

from fairgate.config.schema import Config, Limits, Tls
from fairgate.server.access import route_class
from fairgate.web.app import App
from fairgate.web.listener import Listener
from fairgate.wire.errors import ApiError, quoted

# After the drain: time for the error events of what was cut short to reach their clients.
LAST_WORDS_SECONDS = 1.0

log = logging.getLogger("fairgate")


class Listeners:
    def __init__(self, config: Config) -> None:
        self._client = Listener(config.listen, config.tls)
        self._admin = Listener(config.admin_listen, config.tls) if config.admin_listen else None
        self._all = [each for each in (self._client, self._admin) if each]
        self.url = self._client.url
        self.admin_url = self._all[-1].url

    async def start(self, app: App) -> None:
        self._app = app
        if self._admin:
            app.register_middleware(self._keep_apart, "request", priority=1)
        await self._client.start(app)
        if self._admin:
            await self._admin.start(app, beside=True)
            log.info("the admin API is at %s", self.admin_url)

    def renew(self, tls: Tls | None) -> None:
        for listener in self._all:
            listener.renew(tls)

    async def drain(self, limits: Limits, cut_short: Callable[[], None]) -> None:
        """`cut_short` ends what outlasts the drain. Monitoring answers until the last request."""
        self._app.ctx.draining = True
        try:
            await asyncio.sleep(limits.drain_delay or 0)
            deadline = monotonic() + limits.drain_timeout
            for listener in self._all:
                if not await listener.drain(deadline - monotonic()):
                    message = "ending the requests that outlasted drain_timeout (%g s)"
                    log.warning(message, limits.drain_timeout)
                    break
        finally:
            cut_short()
            await asyncio.gather(*(each.drain(LAST_WORDS_SECONDS) for each in self._all))
            await self.close()

    async def close(self) -> None:
        for listener in self._all:
            await listener.close()

    def _keep_apart(self, request: Request) -> None:
        # A balancer checks the port that it sends to, and a supervisor the one open longest.
        if request.route is None or (kind := route_class(request.route.parts[0])) == "healthz":
            return
        reached = request.conn_info.sockname if request.conn_info else ()
        if (kind == "inference") == _is_bound_to(self._all[-1].address, reached):
            message = f"There is no route {quoted(f'{request.method} {request.path}')}."
            raise ApiError(404, "no_route", message)


def _is_bound_to(bound: tuple[object, ...], reached: tuple[object, ...]) -> bool:
    if bound[0] in ("0.0.0.0", "::"):  # the length tells IPv4 from IPv6
        return len(reached) == len(bound) and reached[1] == bound[1]
    return reached[:2] == bound[:2]
