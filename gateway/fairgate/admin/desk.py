"""What admin routes have in common: who may call, how input is read, how long they may take."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from enum import Enum
from typing import Any, TypeVar

import msgspec
from sanic import HTTPResponse, Request

from fairgate.store import StoreError
from fairgate.tenancy.authenticator import Authenticator
from fairgate.web.app import App
from fairgate.web.incoming import client_address, credential, read_body
from fairgate.wire.errors import ApiError, invalid, quoted
from fairgate.wire.json import decode_request

MAX_BODY_BYTES = 64 * 1024
MAX_SECONDS = 60

T = TypeVar("T")
Handler = Callable[..., Awaitable[HTTPResponse]]

log = logging.getLogger("fairgate")


class Permission(Enum):
    READ_KEYS = "keys:read"
    WRITE_KEYS = "keys:write"
    READ_SPEND = "spend:read"
    READ_FAIRSHARE = "fairshare:read"


class AdminCall:
    def __init__(self, request: Request, actor: str) -> None:
        self.actor = actor
        self._request = request

    async def body(self, shape: type[T]) -> T:
        fields = decode_request(await read_body(self._request, MAX_BODY_BYTES))
        try:
            return msgspec.convert(fields, shape)
        except msgspec.ValidationError as error:
            raise ApiError(400, "invalid_request", f"{str(error)[:300]}.") from None

    def query(self, *names: str) -> list[str | None]:
        """The values of these parameters. Any other is refused: a typo would filter nothing."""
        try:
            given = self._request.get_args(keep_blank_values=True)
        except ValueError:
            raise ApiError(400, "invalid_request", "The query string is malformed.") from None
        for name, values in given.items():
            if name not in names:
                known = ", ".join(names) or "none"
                raise invalid(name[:80], f"Unknown parameter {quoted(name)}. Known: {known}.")
            if len(values) > 1:
                raise invalid(name, f"The parameter '{name}' is given more than once.")
        return [given.get(name) or None for name in names]


class Desk:
    def __init__(self, app: App, authenticator: Authenticator) -> None:
        self._app = app
        self._authenticator = authenticator

    def route(self, method: str, path: str, needs: Permission) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            async def guarded(request: Request, **parts: Any) -> HTTPResponse:
                address = client_address(request)
                # The master key is the only principal, and holds every permission.
                actor = self._authenticator.authenticate_admin(credential(request), address)
                return await _bounded(handler(AdminCall(request, actor), **parts))

            self._app.route(
                path, methods=[method], stream=True, name=handler.__name__, ctx_permission=needs
            )(guarded)
            return handler

        return register


async def _bounded(work: Awaitable[HTTPResponse]) -> HTTPResponse:
    try:
        async with asyncio.timeout(MAX_SECONDS):
            return await work
    except (StoreError, TimeoutError) as error:
        log.warning("an admin request failed: %s", str(error) or "the store timed out")
        message = "The store is not available. Try again shortly."
        raise ApiError(503, "store_unavailable", message, headers={"retry-after": "5"}) from None
