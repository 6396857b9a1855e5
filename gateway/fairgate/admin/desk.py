"""What admin routes have in common: who may call, how input is read, how long they may take."""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any
from urllib.parse import unquote

from sanic import HTTPResponse, Request

from fairgate.admin.calls import AdminCall, forbidden
from fairgate.admin.declarations import Document, Handler, NoQuery, Route, declare
from fairgate.admin.inputs import body_of, query_of
from fairgate.store import Database, StoreError
from fairgate.tenancy.access import EVERYWHERE, Permission
from fairgate.tenancy.authenticator import Authenticator
from fairgate.tenancy.tokens import find_principal
from fairgate.web.app import App, as_api_error
from fairgate.web.incoming import client_address, credential, leave_body_unsent, new_request_id
from fairgate.web.responses import document, json_response, request_id_headers
from fairgate.wire.errors import ApiError

MAX_SECONDS = 60

_PLAIN_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")

log = logging.getLogger("fairgate")


class Desk:
    def __init__(self, app: App, db: Database, authenticator: Authenticator) -> None:
        self.routes: list[Route] = []
        self._app = app
        self._find_principal = partial(find_principal, db)
        self._authenticator = authenticator

    def route(
        self,
        line: str,
        needs: Permission,
        *,
        scoped: bool = False,
        status: int = 200,
        answer: Document | None = None,
    ) -> Callable[[Handler], Handler]:
        """Declares a route such as "DELETE /admin/keys/{key_id}".

        The handler takes an `AdminCall`, the path's parts by name, and structs as `body` and
        `query` if it wants them. It returns a struct. Its annotations and its docstring go into
        the OpenAPI document.

        The caller must hold `needs` everywhere, which only proxy roles do. With `scoped`, it is
        for the handler to check the scope, or to filter by `call.reach`.
        """

        def register(handler: Handler) -> Handler:
            route = declare(line, needs, scoped, status, answer, handler)
            self.routes.append(route)

            async def serve(request: Request, **parts: str) -> HTTPResponse:
                return await self._serve(route, request, parts)

            self._app.route(
                route.sanic_path,
                methods=[route.method],
                stream=True,
                name=handler.__name__,
                ctx_permission=needs,
            )(serve)
            return handler

        return register

    async def _serve(self, route: Route, request: Request, parts: dict[str, str]) -> HTTPResponse:
        request_id = request.headers.getone("x-request-id", "")
        if not _PLAIN_ID.fullmatch(request_id):
            request_id = new_request_id()
        try:
            response = await self._answer(route, request, parts)
        except Exception as failure:
            error = _as_refusal(failure)
            leave_body_unsent(request)
            response = document(error.body(request_id), "application/json", error.status)
            response.headers.update(error.headers)
        response.headers.update(request_id_headers(request_id))
        return response

    async def _answer(self, route: Route, request: Request, parts: dict[str, str]) -> HTTPResponse:
        call = await self._admit(route, request)
        inputs: dict[str, object] = {name: unquote(text) for name, text in parts.items()}
        query = query_of(request, route.query)
        if route.query is not NoQuery:
            inputs["query"] = query
        if route.body is not None:
            inputs["body"] = await body_of(request, route.body)
            # A body can be held back for a minute, and the caller's rights may have ended since.
            call = await self._admit(route, request)
        work = asyncio.wait_for(route.handler(call, **inputs), MAX_SECONDS)
        answer = await (work if route.method == "GET" else _to_the_end(work))
        return answer if isinstance(answer, HTTPResponse) else json_response(answer, route.status)

    async def _admit(self, route: Route, request: Request) -> AdminCall:
        principal = await self._authenticator.authenticate_admin(
            credential(request), client_address(request), self._find_principal
        )
        call = AdminCall(principal, route.needs)
        if not route.scoped:
            call.require(EVERYWHERE)
        elif route.method != "GET" and not principal.may_somewhere(route.needs):
            raise forbidden(route.needs)
        return call


async def _to_the_end(work: Coroutine[Any, Any, object]) -> object:
    """Even if the client leaves: a change must not commit after its caches were cleared."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


def _as_refusal(error: Exception) -> ApiError:
    if not isinstance(error, StoreError | TimeoutError):
        return as_api_error(error)
    log.warning("an admin request failed: %s", str(error) or "the store timed out")
    message = "The store is not available. Try again shortly."
    return ApiError(503, "store_unavailable", message, headers={"retry-after": "5"})
