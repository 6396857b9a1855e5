"""JSON-RPC requests to a tool server in one revision, and in one session if it has those."""

import asyncio
import itertools
import re
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from random import getrandbits
from typing import Any

import msgspec
from mcp.shared import inbound
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    METHOD_NOT_FOUND,
    PROTOCOL_VERSION_META_KEY,
)
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from fairgate.infra.config.schema import KIB
from fairgate.wire.contracts.mcp import Fault, Object, Progress
from fairgate_sidecars.mcp.endpoint import Allowance, Endpoint, Malformed, Response, Unavailable
from fairgate_sidecars.mcp.revisions import IDENTITY, MODERN

SMALL_BYTES = 1024 * KIB  # for the answers that are neither a result nor a list
ASIDE_SECONDS = 5.0
MIN_RESUME_SECONDS = 0.1

_SESSION_ID = re.compile(rb"[!-~]{1,4096}")
# A server without sessions sees the ids of all instances side by side.
_ids = itertools.count(getrandbits(30))

Spawn = Callable[[Coroutine[Any, Any, None]], None]
OnProgress = Callable[[Progress], None]


class Refused(Exception):
    """The server answered with a JSON-RPC error, or with an HTTP error and no such body."""

    def __init__(self, status: int, fault: Fault | None) -> None:
        super().__init__(f"it answered error {fault.code}" if fault else f"it answered {status}")
        self.status = status
        self.fault = fault


class Channel:
    def __init__(self, endpoint: Endpoint, version: str, spawn: Spawn) -> None:
        self.version = version
        self.session_id: str | None = None
        self._endpoint = endpoint
        self._spawn = spawn

    async def shake_hands(self) -> None:
        offer = {"protocolVersion": self.version, "capabilities": {}, "clientInfo": IDENTITY}
        agreed = (await self.request("initialize", offer)).get("protocolVersion")
        if agreed not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise Malformed("it speaks no supported revision")
        self.version = agreed
        await self._tell("POST", {"jsonrpc": "2.0", "method": "notifications/initialized"})

    async def has_expired(self) -> bool:
        try:
            await self.request("ping", {})
        except Refused as refused:
            return refused.status in (400, 404)
        return False

    def end(self) -> None:
        if self.session_id is not None:
            self._spawn(self._tell("DELETE", None))

    async def request(
        self,
        method: str,
        params: Object,
        allowance: Allowance | None = None,
        *,
        capabilities: Object | None = None,
        mirrored: Mapping[str, str] | None = None,
        on_progress: OnProgress | None = None,
    ) -> Object:
        """Posts it exactly once, and returns its result."""
        request_id, headers = next(_ids), self._headers()
        meta: Object = {"progressToken": request_id} if on_progress else {}
        if self.version == MODERN:
            meta[PROTOCOL_VERSION_META_KEY] = MODERN
            meta[CLIENT_CAPABILITIES_META_KEY] = capabilities or {}
            meta[CLIENT_INFO_META_KEY] = IDENTITY
            headers |= {inbound.MCP_METHOD_HEADER: method, **(mirrored or {})}
        elif method == "initialize":
            headers = {}
        params = params | {"_meta": meta} if meta else params
        message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        try:
            return await self._follow(
                message, headers, allowance or Allowance(SMALL_BYTES), on_progress
            )
        except (asyncio.CancelledError, Malformed):
            # A closed connection cancels nothing in the handshake revisions.
            if self.version != MODERN and method == "tools/call":
                notice = {"method": "notifications/cancelled", "params": {"requestId": request_id}}
                self._spawn(self._tell("POST", {"jsonrpc": "2.0", **notice}))
            raise

    async def _follow(
        self,
        message: Object,
        headers: dict[str, str],
        allowance: Allowance,
        on_progress: OnProgress | None,
    ) -> Object:
        """A stream that ends early is taken up by GET, which asks for no new work."""
        exchange = self._endpoint.send("POST", headers, message, allowance)
        place = None
        while True:
            with exchange as response:
                answer = await self._await_answer(response, message["id"], on_progress)
            if message["method"] == "initialize" and place is None:
                self._take_session(response)
            if place is not None and response.status != 200:
                raise Unavailable("its stream broke off and could not be resumed")
            if answer is not None:
                return _result(answer, response.status)
            place = None if self.version == MODERN else response.resumption() or place
            if place is None or response.status != 200:
                raise _no_answer(response)
            await asyncio.sleep(max(place[1], MIN_RESUME_SECONDS))
            headers = self._headers() | {"last-event-id": place[0]}
            exchange = self._endpoint.send("GET", headers, None, allowance)

    async def _await_answer(
        self, response: Response, request_id: int, on_progress: OnProgress | None
    ) -> Object | None:
        while message := await response.next():
            if "method" not in message:
                # An error from before the request was read cannot name it.
                anonymous = "error" in message and (response.status != 200 or not message.get("id"))
                if anonymous or message.get("id") == request_id:
                    return message
            elif "id" in message and self.version != MODERN:
                await self._decline(message)
            elif on_progress and (progress := _progress(message, request_id)):
                on_progress(progress)
        return None

    async def _decline(self, request: Object) -> None:
        """No capability was declared, so a ping is all that a server may ask."""
        unknown = {"error": Fault(METHOD_NOT_FOUND, "Method not found")}
        answer: Mapping[str, object] = {"result": {}} if request["method"] == "ping" else unknown
        await self._tell("POST", {"jsonrpc": "2.0", "id": request["id"], **answer})

    async def _tell(self, method: str, message: Object | None) -> None:
        with suppress(TimeoutError, Malformed):
            async with asyncio.timeout(ASIDE_SECONDS):
                sending = self._endpoint.send(method, self._headers(), message, Allowance(KIB))
                with sending as response:
                    await response.next()

    def _take_session(self, response: Response) -> None:
        if given := response.headers.get(b"mcp-session-id", b"").strip():
            if not _SESSION_ID.fullmatch(given):
                raise Malformed("its session id is not visible ASCII")
            self.session_id = given.decode()

    def _headers(self) -> dict[str, str]:
        session = {"mcp-session-id": self.session_id} if self.session_id else {}
        return {inbound.MCP_PROTOCOL_VERSION_HEADER: self.version, **session}


def _progress(message: Object, token: int) -> Progress | None:
    params = message.get("params")
    if message["method"] != "notifications/progress" or not isinstance(params, dict):
        return None
    try:
        return msgspec.convert(params, Progress) if params.get("progressToken") == token else None
    except msgspec.ValidationError:
        return None


def _result(answer: Object, status: int) -> Object:
    if answer.get("error") is not None:
        try:
            raise Refused(status, msgspec.convert(answer["error"], Fault))
        except msgspec.ValidationError:
            raise Malformed("its error is not a JSON-RPC error") from None
    result = answer.get("result")
    if status != 200:
        raise Refused(status, None)
    if not isinstance(result, dict):
        raise Malformed("its answer has no result")
    return result


def _no_answer(response: Response) -> Exception:
    if 300 <= response.status < 400:
        return Unavailable("it answered with a redirect, and those are not followed")
    if response.status >= 400:
        return Refused(response.status, None)
    if response.broken:
        return Unavailable(str(response.broken))
    return Malformed("it sent no answer to the request")
