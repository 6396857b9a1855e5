"""A client's connection: Sanic's, with the limits that it lacks, and the access log.

Sanic's time-outs measure silence, so a trickle of bytes resets them. These bound total time.
"""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic, perf_counter
from typing import Any

from sanic import Request
from sanic.exceptions import BadRequest
from sanic.http import Stage
from sanic.server.protocols.http_protocol import HttpProtocol
from sanic_routing import Route

from fairgate.infra.config.schema import Limits
from fairgate.infra.web.fastpath import ClientHttp, serve_directly
from fairgate.infra.web.incoming import READ_AHEAD_BYTES, client_address, make_request_id
from fairgate.wire.errors import Serving, serving

CLIENT_LEFT = 499

# Asked every few seconds by a machine, and of interest only when they fail.
_POLLED = ("healthz", "livez", "readyz", "metrics", "v1/status")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

access_log = logging.getLogger("fairgate.access")


def _is_access_logged() -> bool:
    return access_log.isEnabledFor(logging.INFO)


def log_access(request: Request, http: Any) -> None:
    """Logs one request. It names the route, since a path or a query can hold users' text."""
    left = http.response is None or (http.protocol.conn_info.lost and http.stage is not Stage.IDLE)
    status = CLIENT_LEFT if left else http.response.status
    route = request.route.path if request.route else None
    if status == 200 and route in _POLLED:
        return
    fields = {
        "method": request.method if request.method in _METHODS else "other",
        "route": "none" if route is None else f"/{route}",
        "status": status,
        "duration_ms": round((perf_counter() - http.perft0) * 1000, 1),
        "client": client_address(request),
    }
    access_log.info("request", extra={"fields": fields})


class TooSlow(BadRequest):
    """A client took longer than the limit to send."""

    status_code = 408


class ClientProtocol(HttpProtocol):
    """One client's connection."""

    HTTP_CLASS = ClientHttp

    __slots__ = (
        "_more",
        "_read_deadline",
        "_reading",
        "_stall",
        "direct_routes",
        "limits",
        "on_pressure",
    )

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.limits: Limits = self.app.ctx.limits
        self.request_handler = self._handle
        self.direct_routes: dict[bytes, Route] = self.app.ctx.direct_routes
        # Told True when the client stops taking bytes, and False when it goes on.
        self.on_pressure: Callable[[bool], None] | None = None
        self._more: asyncio.Future[None] | None = None
        self._reading: tuple[int, Stage] | None = None
        self._read_deadline = 0.0
        self._stall: asyncio.TimerHandle | None = None

    @property
    def congested(self) -> bool:
        return self._stall is not None

    async def _handle(self, request: Request) -> None:
        http = self._http
        if self._stall is not None:
            await self._can_write.wait()  # pipelined answers must not pile up unread
        # Only an answer that says so ends its connection: the client would use it again otherwise.
        if self.app.ctx.draining:
            http.keep_alive = False
        serving.set(current := Serving(make_request_id()))
        try:
            if (route := http.direct_route) is None:
                await self.app.handle_request(request)
            else:
                await serve_directly(request, route)
        finally:
            if _is_access_logged():
                log_access(request, http)
            current.id = ""
        # An answer that ends its connection may still be on its way, and closing would cut it.
        if self._stall is not None:
            await self._can_write.wait()
            self.mark_activity()

    def data_received(self, data: bytes) -> None:
        self._time = monotonic()
        self.recv_buffer += data
        if len(self.recv_buffer) >= READ_AHEAD_BYTES and self.transport:
            self.transport.pause_reading()
        if self._more is not None and not self._more.done():
            self._more.set_result(None)

    async def receive_more(self) -> None:
        """Waits on a bare future, where Sanic has an `Event` that costs several times as much."""
        http = self._http
        assert self.transport is not None
        self.transport.resume_reading()
        more = self._more = self.loop.create_future()
        if http.stage is Stage.IDLE and not http.request_body:
            await more
            return
        in_head = http.stage is Stage.REQUEST
        reading = (self.state["requests_count"], Stage.REQUEST if in_head else Stage.HANDLER)
        limit = self.limits.read_header_timeout if in_head else self.limits.read_timeout
        if reading != self._reading:
            self._reading, self._read_deadline = reading, self.loop.time() + limit
        try:
            async with asyncio.timeout_at(self._read_deadline):
                await more
        except TimeoutError:
            http.keep_alive = False
            http.request_body = None
            part = "headers" if in_head else "body"
            raise TooSlow(f"The request's {part} did not arrive within {limit:g} s") from None

    def close(self, timeout: float | None = None) -> None:
        # Sanic would give unsent bytes 5 s. Under TLS they are a whole answer, and show no stall.
        super().close(self.limits.write_timeout if timeout is None else timeout)

    def close_if_idle_for(self, seconds: float) -> None:
        # A congested one has an answer that is still on its way.
        if self._http is not None and not self.congested and monotonic() - self._time >= seconds:
            self.close_if_idle()

    def mark_activity(self) -> None:
        self._time = monotonic()

    def pause_writing(self) -> None:
        super().pause_writing()  # type: ignore[no-untyped-call]
        self._watch_stall(None)
        if self.on_pressure is not None:
            self.on_pressure(True)

    def resume_writing(self) -> None:
        super().resume_writing()  # type: ignore[no-untyped-call]
        if self._stall is not None:
            self._stall.cancel()
            self._stall = None
        if self.on_pressure is not None:
            self.on_pressure(False)

    def _watch_stall(self, unsent_before: int | None) -> None:
        if self.transport is None:
            return
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self.transport.abort()
        else:
            self._stall = self.loop.call_later(self.limits.write_timeout, self._watch_stall, unsent)
