"""`/mcp`: who is asking, within which limits, and for what."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from secrets import token_hex

from sanic import Request

from fairgate.admission.leases import Admission, Claim
from fairgate.admission.rates import rates_of
from fairgate.audit.log import AuditLog
from fairgate.config.schema import Config
from fairgate.contracts import mcp as api
from fairgate.identity.resource import challenge
from fairgate.sidecars.client import SidecarClient
from fairgate.sidecars.instance import SidecarError
from fairgate.store import StoreError
from fairgate.telemetry.traces import record_caller, within
from fairgate.tenancy.authenticator import Authenticator, Caller
from fairgate.tools.allowlists import ToolAllowlists
from fairgate.tools.calls import READ_SECONDS, Calls
from fairgate.tools.cancelling import Cancellable
from fairgate.tools.catalog import Catalog
from fairgate.tools.reply import REFUSED, Reply
from fairgate.tools.trail import Instruments, Trail
from fairgate.web.app import as_api_error
from fairgate.web.incoming import client_address, credential, leave_body_unsent, read_body
from fairgate.wire.errors import ApiError

log = logging.getLogger("fairgate")


@dataclass
class McpEndpoint:
    config: Callable[[], Config]
    max_body_bytes: Callable[[Caller], int]
    authenticator: Authenticator
    admission: Admission
    audit: AuditLog
    sidecar: SidecarClient
    catalog: Catalog
    allowlists: ToolAllowlists
    calls: Calls
    instruments: Instruments
    cancellable: Cancellable

    async def serve(self, request: Request) -> None:
        reply = Reply(request)
        try:
            self._check_door(request)
            with within(reply.span.child("auth")):
                caller = await self._authenticate(request)
            record_caller(reply.span, caller.org, caller.team, caller.key_id)
            await self._answer(request, caller, reply)
        except Exception as failure:
            error = _as_refusal(failure)
            self.instruments.refused[(error.code,)] += 1
            leave_body_unsent(request)
            reply.refuse(error)
        finally:
            reply.close()

    def _check_door(self, request: Request) -> None:
        if not self.catalog.shelves:
            raise ApiError(404, "no_route", "This gateway has no MCP servers.")
        if "origin" in request.headers:
            raise ApiError(403, "forbidden_origin", "This route does not answer web pages.")
        if request.method != "POST":
            message = "This route takes POST only: it has no stream of its own, and no sessions."
            raise ApiError(405, "no_route", message, headers={"allow": "POST"})

    async def _authenticate(self, request: Request) -> Caller:
        """Every 401 of this route comes from here."""
        secret, address = credential(request), client_address(request)
        try:
            return await self.authenticator.authenticate(secret, address)
        except ApiError as error:
            if error.status == 401 and (jwt := self.config().jwt):
                error.headers = {"WWW-Authenticate": challenge(request, jwt)}
            raise

    async def _answer(self, request: Request, caller: Caller, reply: Reply) -> None:
        headers = _protocol_headers(request)
        posted = api.Read(headers, await read_body(request, self.max_body_bytes(caller)))
        reading = await self.sidecar.call(api.READ, posted, api.Reading, timeout=READ_SECONDS)
        del posted
        message = reading.message
        session = request.headers.getone("mcp-session-id", "")
        if isinstance(message, api.CancelCall):
            self.cancellable.cancel(caller.key_id, session, message.id)
            return reply.send(202)
        reply.id = message.id
        if isinstance(message, api.Answer):
            if message.handshake:
                # It holds no state. Clients of one key number their requests alike, and this
                # tells whose a cancellation is.
                reply.headers["mcp-session-id"] = token_hex(16)
            return reply.send(message.status, message.result, message.error)
        if isinstance(message, api.ListTools):
            reply.span.set({"mcp.method.name": "tools/list"})
            allowed = await self.allowlists.of(caller.team)
            tools = await self.catalog.listing(allowed, modern=message.modern)
            return reply.send(200, message.result | {"tools": tools})
        reply.span.set({"mcp.method.name": "tools/call"})
        trail = Trail(
            self.audit, self.instruments, caller, reply.request_id, client_address(request)
        )
        if message.modern:
            return await self._call(message, headers, trail, reply)
        try:
            async with self.cancellable.running(caller.key_id, session, message.id):
                await self._call(message, headers, trail, reply)
        except TimeoutError:
            reply.send(200, error=api.Fault(REFUSED, "Cancelled.", {"code": "cancelled"}))

    async def _call(
        self, asked: api.CallTool, headers: api.Headers, trail: Trail, reply: Reply
    ) -> None:
        caller, config = trail.caller, self.config()
        claim = Claim(caller.key_id, rates_of(caller, config), 0, (), "", "", 0, 0)
        permit = await self.admission.enter(claim)
        try:
            reply.headers.update(permit.headers)
            reply.keep_alive(config.limits.stream_keep_alive)
            await self.calls.make(asked, headers, trail, reply)
        finally:
            permit.settle(0, 0)


def _protocol_headers(request: Request) -> api.Headers:
    return [
        (name.lower(), value.strip(" \t").encode(errors="replace").decode())
        for name, value in request.headers.items()
        if name.lower().startswith("mcp-")
    ]


def _as_refusal(error: Exception) -> ApiError:
    if isinstance(error, SidecarError):
        code, what = "mcp_unavailable", "The MCP sidecar is not available"
    elif isinstance(error, StoreError):
        code, what = "store_unavailable", "The store and its audit log are not available"
    else:
        return as_api_error(error)
    log.debug("/mcp: %s", error)
    return ApiError(503, code, f"{what}, so no tool was called.", headers={"retry-after": "5"})
