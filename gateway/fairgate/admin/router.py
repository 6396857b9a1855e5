"""What admin routes have in common: who may call, how input is read, how long they may take.

Bodies and query strings as structs, or a 400 that names the field.
"""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
from msgspec import Struct, structs
from sanic import HTTPResponse, Request

from fairgate.admin.calls import AdminCall, forbidden
from fairgate.admin.declarations import Document, Handler, NoQuery, Route, declare
from fairgate.admin.recording import CLIENT_LEFT, AuditedRequest, Recorder
from fairgate.infra.store import Database, StoreError
from fairgate.infra.web.app import App, as_api_error, document, json_response, request_id_headers
from fairgate.infra.web.incoming import (
    adopt_request_id,
    client_address,
    credential,
    leave_body_unsent,
    new_request_id,
    read_body,
)
from fairgate.records.audit.changes import cause
from fairgate.tenancy.access import EVERYWHERE, Permission, Principal
from fairgate.tenancy.authenticator import Authenticator
from fairgate.tenancy.identity.sessions import Sessions, has_cookie
from fairgate.tenancy.tokens import find_principal
from fairgate.wire.errors import ApiError, invalid, quoted
from fairgate.wire.json import decode_request

MAX_BODY_BYTES = 64 * 1024

S = TypeVar("S", bound=Struct)

_LOCATED = re.compile(r"(.*) - at `\$\.(\w+)[^`]*`", re.DOTALL)


async def body_of(request: Request, shape: type[S]) -> S:
    """No body is the same as an empty object."""
    raw = (await read_body(request, MAX_BODY_BYTES)).removeprefix(b"\xef\xbb\xbf") or b"{}"
    _check_names("field", list(decode_request(raw)), shape)
    try:
        # From the bytes again, so that an amount keeps every digit.
        return msgspec.json.decode(raw, type=shape)
    except msgspec.ValidationError as error:
        raise _named(error) from None


def query_of(request: Request, shape: type[S]) -> S:
    """An empty value counts as absent. An unknown name is refused: a typo would filter nothing."""
    try:
        given = request.get_args(keep_blank_values=True)
    except ValueError:
        raise ApiError(400, "invalid_request", "The query string is malformed.") from None
    for name, values in given.items():
        if len(values) > 1:
            raise invalid(name[:80], f"The parameter {quoted(name)} is given more than once.")
    known = {field.encode_name for field in structs.fields(shape)}
    wanted = {name: value for name, (value,) in given.items() if value or name not in known}
    return from_texts("parameter", wanted, shape)


def from_texts(noun: str, given: Mapping[str, object], shape: type[S]) -> S:
    """For a query string or a form, where a number is a text too."""
    _check_names(noun, list(given), shape)
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        raise _named(error) from None


def _check_names(noun: str, given: list[str], shape: type[Struct]) -> None:
    known = {field.encode_name: field.required for field in structs.fields(shape)}
    for name in given:
        if name not in known:
            choices = ", ".join(known) or "none"
            raise invalid(name[:80], f"Unknown {noun} {quoted(name)}. Known: {choices}.")
    for name, required in known.items():
        if required and name not in given:
            raise invalid(name, f"The {noun} '{name}' is required.")


def _named(error: msgspec.ValidationError) -> ApiError:
    if match := _LOCATED.fullmatch(str(error)):
        return invalid(match[2], f"'{match[2]}' is wrong: {match[1][:200]}.")
    return ApiError(400, "invalid_request", f"{str(error)[:300]}.")


MAX_SECONDS = 60

log = logging.getLogger("fairgate")


class AdminRouter:
    def __init__(
        self,
        app: App,
        db: Database,
        authenticator: Authenticator,
        recorder: Recorder,
        sessions: Sessions,
    ) -> None:
        self.routes: dict[str, Route] = {}
        self._app = app
        self._db = db
        self._recorder = recorder
        self._sessions = sessions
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
        audited: bool | None = None,
    ) -> Callable[[Handler], Handler]:
        """Declares a route such as "DELETE /admin/keys/{key_id}".

        The handler takes an `AdminCall`, the path's parts by name, and structs as `body` and
        `query` if it wants them. It returns a struct. Its annotations and its docstring go into
        the OpenAPI document.

        The caller must hold `needs` everywhere, which only proxy roles do. With `scoped`, it is
        for the handler to check the scope, or to filter by `call.reach`.

        Every request but a GET gets an audit entry, unless `audited` says otherwise.
        """

        def register(handler: Handler) -> Handler:
            route = declare(line, needs, scoped, status, answer, audited, handler)
            self.routes[line] = route

            async def serve(request: Request, **parts: str) -> HTTPResponse:
                return await self._serve(route, request, parts)

            self._app.route(
                route.sanic_path,
                methods=[route.method],
                stream=True,
                name=handler.__name__,
                ctx_permission=needs,
            )(serve)
            if route.audited:
                names = [self._app.generate_name(handler.__name__)]
                turned_away = partial(self._turned_away, route)
                self._app.register_named_middleware(turned_away, names, "response")
            return handler

        return register

    async def call(
        self, request: Request, principal: Principal, line: str, given: Mapping[str, object]
    ) -> Any:
        """A route's answer without HTTP, checked and audited alike. A refusal is an `ApiError`.

        `given` holds the path's parts, and the fields of the body or else of the query.
        """
        route, fields = self.routes[line], dict(given)
        inputs: dict[str, Any] = {name: fields.pop(name) for name in route.parts}
        visit = AuditedRequest(route, new_request_id(), client_address(request), inputs)
        status, code = CLIENT_LEFT, "client_left"
        try:
            call = _permit(visit, principal)
            if (shape := route.body or route.query) is not NoQuery:
                inputs["body" if route.body else "query"] = from_texts("field", fields, shape)
            answer = await self._handle(visit, call)
            status, code = route.status, ""
            return answer
        except Exception as failure:
            error = as_refusal(failure)
            status, code = error.status, error.code
            raise error from None
        finally:
            if route.audited:
                await _to_the_end(self._recorder.finish(visit, status, code))

    async def _serve(self, route: Route, request: Request, parts: dict[str, str]) -> HTTPResponse:
        visit = request.ctx.visit = _visit(route, request, parts)
        status, code = CLIENT_LEFT, "client_left"
        try:
            response = await self._answer(visit, request)
            status, code = response.status, ""
        except Exception as failure:
            error = as_refusal(failure)
            status, code = error.status, error.code
            leave_body_unsent(request)
            response = document(error.body(visit.request_id), "application/json", error.status)
            response.headers.update(error.headers)
        finally:
            if route.audited:
                await _to_the_end(self._recorder.finish(visit, status, code))
        response.headers.update(request_id_headers(visit.request_id))
        return response

    async def _turned_away(self, route: Route, request: Request, response: HTTPResponse) -> None:
        """A request from the wrong network is refused before it gets to `_serve`."""
        if not hasattr(request.ctx, "visit"):
            visit = _visit(route, request, request.match_info)
            visit.request_id = response.headers.get("x-request-id", visit.request_id)
            await self._recorder.finish(visit, response.status, "forbidden_network")

    async def _answer(self, visit: AuditedRequest, request: Request) -> HTTPResponse:
        route, inputs = visit.route, visit.inputs
        call = await self._admit(visit, request)
        query = query_of(request, route.query)
        if route.query is not NoQuery:
            inputs["query"] = query
        if route.body is not None:
            inputs["body"] = await body_of(request, route.body)
            # A body can be held back for a minute, and the caller's rights may have ended since.
            call = await self._admit(visit, request)
        elif request.headers.getone("content-length", None) == "0":
            await read_body(request, 0)  # or Sanic logs an error for the body that is not there
        answer, render = await self._handle(visit, call), route.answer.render
        return await render(answer) if render else json_response(answer, route.status)

    async def _handle(self, visit: AuditedRequest, call: AdminCall) -> object:
        if visit.route.audited:
            return await _to_the_end(self._handle_audited(visit, call))
        return await asyncio.wait_for(visit.route.handler(call, **visit.inputs), MAX_SECONDS)

    async def _handle_audited(self, visit: AuditedRequest, call: AdminCall) -> object:
        """Runs as a task of its own, so the cause ends with it."""
        await visit.wording.look_up_users(self._db)
        visit.wording.accept(True)  # as it will be, if a change is made
        cause.set(visit.cause)
        return await asyncio.wait_for(visit.route.handler(call, **visit.inputs), MAX_SECONDS)

    async def _admit(self, visit: AuditedRequest, request: Request) -> AdminCall:
        bearer = credential(request)
        if not bearer and has_cookie(request):
            session = await self._sessions.require(request)
            if visit.route.method != "GET":
                session.check(request)
            return _permit(visit, session.principal)
        principal = await self._authenticator.authenticate_admin(
            bearer, visit.address, self._find_principal
        )
        return _permit(visit, principal, bearer)


def _permit(visit: AuditedRequest, principal: Principal, bearer: str = "") -> AdminCall:
    route = visit.route
    call = visit.call = AdminCall(principal, route.needs, bearer=bearer)
    if not route.scoped:
        call.require(EVERYWHERE)
    elif route.method != "GET" and not principal.may_somewhere(route.needs):
        raise forbidden(route.needs)
    return call


def _visit(route: Route, request: Request, parts: dict[str, str]) -> AuditedRequest:
    request_id = adopt_request_id(request)
    inputs = {name: unquote(text) for name, text in parts.items()}
    return AuditedRequest(route, request_id, client_address(request), inputs)


async def _to_the_end(work: Coroutine[Any, Any, object]) -> object:
    """Even if the client leaves: a change must not commit after its caches were cleared."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


def as_refusal(error: Exception) -> ApiError:
    if not isinstance(error, StoreError | TimeoutError):
        return as_api_error(error)
    log.warning("an admin request failed: %s", str(error) or "the store timed out")
    message = "The store is not available. Try again shortly."
    return ApiError(503, "store_unavailable", message, headers={"retry-after": "5"})
