"""The life of a tool call: allow-list, guardrails, audit, the call itself, and audit again."""

import asyncio
from collections.abc import Callable

from msgspec.structs import asdict

from fairgate.contracts import mcp as api
from fairgate.sidecars.client import SidecarClient
from fairgate.sidecars.instance import SidecarError
from fairgate.telemetry.traces import within
from fairgate.tenancy.callers import Caller
from fairgate.tools.allowlists import ToolAllowlists
from fairgate.tools.catalog import GRACE_SECONDS, Catalog
from fairgate.tools.relay import relay
from fairgate.tools.reply import INTERNAL_ERROR, INVALID_PARAMS, REFUSED, Reply
from fairgate.tools.screening import Guarding, Screen
from fairgate.tools.trail import Trail
from fairgate.wire.errors import ApiError

READ_SECONDS = 30.0
MAX_NAME_CHARS = 200


class _Denied(Exception):
    def __init__(self, reason: str, fault: api.Fault, status: int = 200) -> None:
        self.reason = reason
        self.fault = fault
        self.status = status


class Calls:
    def __init__(
        self,
        sidecar: SidecarClient,
        catalog: Catalog,
        allowlists: ToolAllowlists,
        guarding_of: Callable[[Caller], Guarding | None],
    ) -> None:
        self._sidecar = sidecar
        self._catalog = catalog
        self._allowlists = allowlists
        self._guarding_of = guarding_of

    async def make(
        self, asked: api.CallTool, headers: api.Headers, trail: Trail, reply: Reply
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
        self, asked: api.CallTool, headers: api.Headers, trail: Trail, reply: Reply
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

    async def _guard(self, call: api.Call, trail: Trail) -> Screen | None:
        try:
            if (guarding := self._guarding_of(trail.caller)) is None:
                return None
            screen = Screen(guarding, trail.request_id)
            await screen.call(call)
        except ApiError as error:
            status = 503 if error.status >= 500 else 200
            raise _Denied("guardrail", _verdict("The tool was not called", error), status) from None
        return screen

    def _name(self, spelt: str, trail: Trail) -> None:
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
