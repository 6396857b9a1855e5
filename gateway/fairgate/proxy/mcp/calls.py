"""The life of a tool call: allow-list, guardrails, audit, the call itself, and audit again.

A call on its way through the sidecar.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import asdict

from fairgate.infra.sidecars.client import MAX_ANSWER_BYTES, SidecarClient, SidecarError
from fairgate.infra.telemetry.traces import within
from fairgate.proxy.mcp.allowlists import ToolAllowlists
from fairgate.proxy.mcp.auditing import CallAudit
from fairgate.proxy.mcp.catalog import GRACE_SECONDS, ToolCatalog
from fairgate.proxy.mcp.reply import INTERNAL_ERROR, INVALID_PARAMS, REFUSED, RpcReply
from fairgate.proxy.mcp.screening import Screen, ToolGuarding
from fairgate.tenancy.callers import Caller
from fairgate.wire.contracts import mcp as api
from fairgate.wire.contracts.mcp import CALL, Call, Outcome, Progress
from fairgate.wire.errors import ApiError
from fairgate.wire.sse import EventSplitter

# Progress that guardrails have yet to read. Past this, the oldest is dropped.
MAX_BACKLOG = 1024

_decode = msgspec.json.Decoder(Progress | Outcome).decode


async def relay(
    sidecar: SidecarClient,
    call: Call,
    timeout: float,
    on_progress: Callable[[list[Progress]], Awaitable[None]],
) -> Outcome:
    """Raises `SidecarError`. Cancelling it closes the connection, which cancels the call."""
    splitter, news = EventSplitter(MAX_ANSWER_BYTES), asyncio.Event()
    backlog: deque[Progress] = deque(maxlen=MAX_BACKLOG)
    outcomes: list[Outcome] = []

    def on_data(data: bytes) -> None:
        try:
            for event in (_decode(event) for _, event in splitter.feed(data)):
                if isinstance(event, Outcome):
                    outcomes.append(event)
                elif call.progress:
                    backlog.append(event)
                    news.set()
        except (ValueError, RecursionError):
            raise SidecarError("its answer is malformed", status=502, code="bad_answer") from None

    sending = asyncio.create_task(sidecar.call_once(CALL, call, on_data, timeout=timeout))
    sending.add_done_callback(lambda _: news.set())
    try:
        while backlog or not sending.done():
            if backlog:
                batch = list(backlog)
                backlog.clear()
                await on_progress(batch)
            else:
                await news.wait()
                news.clear()
    finally:
        sending.cancel()
        failure = sending.exception() if sending.done() and not sending.cancelled() else None
    if outcomes:
        return outcomes[0]
    raise failure or SidecarError("its answer has no outcome", status=502, code="bad_answer")


READ_SECONDS = 30.0
MAX_NAME_CHARS = 200


class _Denied(Exception):
    def __init__(self, reason: str, fault: api.Fault, status: int = 200) -> None:
        self.reason = reason
        self.fault = fault
        self.status = status


class ToolCalls:
    def __init__(
        self,
        sidecar: SidecarClient,
        catalog: ToolCatalog,
        allowlists: ToolAllowlists,
        guarding_of: Callable[[Caller], ToolGuarding | None],
    ) -> None:
        self._sidecar = sidecar
        self._catalog = catalog
        self._allowlists = allowlists
        self._guarding_of = guarding_of

    async def make(
        self, asked: api.CallTool, headers: api.Headers, trail: CallAudit, reply: RpcReply
    ) -> None:
        try:
            call, timeout = await self._authorise(asked, headers, trail, reply)
            screen = await self._guard(call, trail)
        except _Denied as denied:
            await trail.denied(denied.reason)
            return reply.send(denied.status, error=denied.fault)

        async def pass_on(batch: list[api.Progress]) -> None:
            if screen:
                await screen.progress(batch)
            for progress in batch:
                given = {k: v for k, v in asdict(progress).items() if v is not None}
                reply.progress({"progressToken": asked.progress_token, **given})

        try:
            await trail.calling(call)
            with within(reply.span.child(f"execute_tool {trail.tool}", "client")) as span:
                span.set({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": trail.tool})
                outcome = await relay(self._sidecar, call, timeout, pass_on)
                span.set({"fairgate.tool.outcome": outcome.outcome})
                if outcome.outcome not in ("ok", "input_required"):
                    span.fail(outcome.outcome)
            if screen:
                await screen.outcome(outcome)
        except asyncio.CancelledError:
            trail.abandoned()
            raise
        except SidecarError as error:
            await trail.ended("unavailable")
            raise _lost() if error.sent and not 400 <= error.status < 500 else error from None
        except ApiError as error:
            await trail.ended("withheld")
            # Not an HTTP error, which would invite the client to make the call again.
            return reply.send(200, error=_verdict("The tool's result is withheld", error))
        await trail.ended(outcome.outcome)
        reply.send(outcome.status, outcome.result, outcome.error)

    async def _authorise(
        self, asked: api.CallTool, headers: api.Headers, trail: CallAudit, reply: RpcReply
    ) -> tuple[api.Call, float]:
        """The call as it is to be made, and how long it may take."""
        allowed = await self._allowlists.of(trail.caller.team)
        try:
            found = await self._catalog.find(asked.name, allowed)
        except SidecarError as error:
            fault = api.Fault(INTERNAL_ERROR, f"The tool server failed: {error}.")
            raise _Denied("unavailable", fault) from None
        finally:
            self._name(asked.name, trail)
        if found is None:
            reason = "unknown" if allowed.tool(*self._catalog.spell(asked.name)) else "not_allowed"
            message = f"Unknown tool: {asked.name[:MAX_NAME_CHARS]}"
            raise _Denied(reason, api.Fault(INVALID_PARAMS, message))
        server, tool = found
        trail.server, trail.tool = server.name, f"{server.name}.{tool.name}"
        schema = tool.definition["inputSchema"] if tool.mirrors else None
        if schema and asked.modern:
            binding = api.Bind(schema, asked.arguments, headers)
            bound = await self._sidecar.call(api.BIND, binding, api.Bound, timeout=READ_SECONDS)
            if bound.error:
                raise _Denied("header_mismatch", bound.error, 400)
        call = api.Call(
            server=server.name,
            tool=tool.name,
            team=trail.caller.team,
            version=asked.version,
            arguments=asked.arguments,
            schema=schema,
            progress=asked.progress_token is not None and reply.can_stream,
            capabilities=asked.capabilities,
            input_responses=asked.input_responses,
            request_state=asked.request_state,
        )
        return call, server.timeout + GRACE_SECONDS

    async def _guard(self, call: api.Call, trail: CallAudit) -> Screen | None:
        try:
            if (guarding := self._guarding_of(trail.caller)) is None:
                return None
            screen = Screen(guarding, trail.request_id)
            await screen.call(call)
        except ApiError as error:
            status = 503 if error.status >= 500 else 200
            raise _Denied("guardrail", _verdict("The tool was not called", error), status) from None
        return screen

    def _name(self, spelt: str, trail: CallAudit) -> None:
        """A client's text reaches the log only if it could be a tool's name."""
        server, tool = self._catalog.spell(spelt)
        if api.SERVER_NAME.fullmatch(server) and api.TOOL_NAME.fullmatch(tool):
            trail.tool = f"{server}.{tool}"
        trail.server = server if server in self._catalog.shelves else ""


def _verdict(consequence: str, error: ApiError) -> api.Fault:
    code = INTERNAL_ERROR if error.status >= 500 else REFUSED
    return api.Fault(code, f"{consequence}. {error.message}", {"code": error.code})


def _lost() -> ApiError:
    message = "The MCP sidecar failed during the call, which may or may not have been made."
    return ApiError(502, "call_lost", message)
