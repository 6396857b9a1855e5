"""What every sidecar has: a Sanic app behind a bearer token, `/healthz`, `/metrics` and reloads."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace
from sanic import HTTPResponse, Request

from fairgate.infra.config.schema import MIB, Address, Config, Tls
from fairgate.infra.config.secrets import forget_cached_secrets
from fairgate.infra.config.values import is_loopback
from fairgate.infra.telemetry.logs import configure_logging
from fairgate.infra.telemetry.metrics import CONTENT_TYPE, Metrics
from fairgate.infra.telemetry.tracer import Tracer
from fairgate.infra.telemetry.traces import record_status, within
from fairgate.infra.web.app import create_app, document, json_response
from fairgate.infra.web.incoming import adopt_request_id, client_address, credential, read_body
from fairgate.infra.web.listener import Listener
from fairgate.wire.errors import ApiError

MAX_BODY_BYTES = 256 * MIB
DRAIN_SECONDS = 5.0

M = TypeVar("M")
Handler = Callable[[M, Request], Awaitable[object]]


class Host:
    """The server of one sidecar process, to which its service adds routes.

    `instance` tells processes of one sidecar apart, and is the same after a restart.
    """

    def __init__(self, name: str, config: Config, token: str, instance: int) -> None:
        configure_logging(config.log, name)
        self.name = name
        self.config = config
        self.token = token
        self.instance = instance
        self.metrics = Metrics()
        self._tracer = Tracer(f"fairgate-{name}", self.metrics)
        # Each takes the new configuration, or raises and keeps the old one.
        self.on_reload: list[Callable[[Config], Awaitable[None]]] = []
        self.app = create_app(name, replace(config.limits, max_body_bytes=MAX_BODY_BYTES))
        self._calls = self.metrics.counter("sidecar_calls_total", "Calls taken.", "path")
        self.app.add_route(_healthz, "/healthz", ["GET", "HEAD"], name="healthz")
        self.app.add_route(self._scrape, "/metrics", name="metrics")

    def post(self, path: str, shape: type[M], handler: Handler[M]) -> None:
        """Adds a route whose JSON body is decoded as `shape`.

        The handler returns its answer, or None if it has written one. It is cancelled when the
        gateway hangs up, and refuses by raising `ApiError`.
        """
        decode = msgspec.json.Decoder(shape).decode

        async def serve(request: Request) -> HTTPResponse | None:
            self._authenticate(request)
            adopt_request_id(request)
            try:
                message = decode(await read_body(request, MAX_BODY_BYTES))
            except (ValueError, RecursionError) as error:
                raise ApiError(400, "invalid_request", f"The body is not valid: {error}") from None
            self._calls[(path,)] += 1
            with within(self._tracer.join(request)) as span:
                try:
                    answer = await handler(message, request)
                except ApiError as error:
                    record_status(span, error.status, error.code)
                    raise
                record_status(span, 200)
            return None if answer is None else json_response(answer)

        self.app.add_route(serve, path, ["POST"], name=path.replace("/", "_"), stream=True)

    async def reload(self, config: Config) -> None:
        forget_cached_secrets()
        for take in self.on_reload:
            await take(config)
        configure_logging(config.log, self.name)
        self._configure_tracing(config)
        self.config = config

    @asynccontextmanager
    async def serving(self, address: Address, tls: Tls | None) -> AsyncIterator[str]:
        """Starts the service and listens until the block ends. Yields the URL."""
        async with AsyncExitStack() as stack:
            self._configure_tracing(self.config)
            stack.push_async_callback(self._tracer.close)
            listener = self.listener = Listener(address, tls)
            stack.push_async_callback(listener.close)  # for a service that fails to start
            service = import_module(f"fairgate_sidecars.{self.name}.service")
            await stack.enter_async_context(service.serve(self))
            await listener.start(self.app)
            stack.push_async_callback(listener.close)
            stack.push_async_callback(listener.drain, DRAIN_SECONDS)
            yield listener.url

    def _configure_tracing(self, config: Config) -> None:
        if self.name != "exporter":  # no request ever calls it
            self._tracer.configure(config.tracing)

    def _authenticate(self, request: Request) -> None:
        given = credential(request).encode(errors="replace")
        if not hmac.compare_digest(given, self.token.encode()):
            raise ApiError(401, "invalid_token", "This sidecar needs its bearer token.")

    async def _scrape(self, request: Request) -> HTTPResponse:
        if not is_loopback(client_address(request)):
            self._authenticate(request)
        return document(self.metrics.render(), CONTENT_TYPE)


@asynccontextmanager
async def alongside(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs `work` until the block ends."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def _healthz(request: Request) -> HTTPResponse:
    return json_response({"status": "ok"})
