"""A tool server on the `mcp` SDK, for every revision. Run as a program.

The tools named `test_…` are those that the conformance suite asks of a server.
"""

import asyncio
import json
import socket
import sys

import uvicorn
from mcp.server.lowlevel import Server
from mcp.server.streamable_http import EventMessage, EventStore
from mcp.shared.exceptions import MCPError
from mcp_types import CLIENT_CAPABILITIES_META_KEY

TOOLS = {}
PAGE = 7
waiting = {}  # by tag: "running" or "cancelled"

IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
RESOURCE = {"type": "resource", "resource": {"uri": "a://b", "mimeType": "text/plain", "text": "c"}}
FORM = {"type": "object", "properties": {"name": {"type": "string"}}}
ELICIT = {"method": "elicitation/create", "params": {"message": "Who?", "requestedSchema": FORM}}
QUESTION = {"role": "user", "content": {"type": "text", "text": "Where?"}}
SAMPLE = {"method": "sampling/createMessage", "params": {"messages": [QUESTION], "maxTokens": 9}}
ROOTS = {"method": "roots/list", "params": {}}
RICH_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {"address": {"$ref": "#/$defs/address"}},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}


def tool(name, **schema):
    def register(handler):
        listed = {"name": name, "description": name, "inputSchema": {"type": "object", **schema}}
        TOOLS[name] = listed, handler
        return handler

    return register


def text(value):
    return {"content": [{"type": "text", "text": value}]}


def constant(name, result, **schema):
    async def handler(ctx, params):
        return result

    tool(name, **schema)(handler)


def asking(name, *rounds):
    """Each round's questions are asked until they are answered."""

    async def handler(ctx, params):
        states = [f"round-{number}" for number in range(len(rounds))]
        if params.request_state not in (None, *states):
            raise MCPError(-32602, "This state is not mine.")
        at = states.index(params.request_state or states[0])
        answers = params.model_dump(mode="json")["input_responses"] or {}
        at += rounds[at].keys() <= answers.keys()
        if at == len(rounds):
            return text(f"state-ok {json.dumps(answers)}")
        interim = {"inputRequests": rounds[at], "requestState": states[at]}
        return {"resultType": "input_required", **interim}

    tool(name)(handler)


@tool("echo")
async def echo(ctx, params):
    return text(json.dumps(params.arguments)) | {"structuredContent": params.arguments or {}}


@tool("headers", properties={"region": {"type": "string", "x-mcp-header": "Region"}})
async def headers(ctx, params):
    return text("") | {"structuredContent": dict(ctx.request.headers)}


@tool("wait")
async def wait(ctx, params):
    tag = params.arguments["tag"]
    waiting[tag] = "running"
    try:
        await ctx.session.report_progress(1, 2, tag)
        await asyncio.sleep(params.arguments.get("seconds", 60))
    except asyncio.CancelledError:
        waiting[tag] = "cancelled"
        raise
    return text("waited")


@tool("waiting")
async def who_waits(ctx, params):
    return text("") | {"structuredContent": waiting}


@tool("hang_up")
async def hang_up(ctx, params):
    await ctx.close_sse_stream()
    await asyncio.sleep(0.05)
    return text("resumed")


@tool("test_tool_with_progress")
async def with_progress(ctx, params):
    for done in (0, 50, 100):
        await ctx.session.report_progress(done, 100, f"{done} done")
        await asyncio.sleep(0.02)
    return text("done")


@tool("test_missing_capability")
async def missing_capability(ctx, params):
    raise MCPError(-32021, "Sampling is needed.", {"requiredCapabilities": {"sampling": {}}})


@tool("test_input_required_result_capabilities")
async def by_capability(ctx, params):
    declared = ctx.params["_meta"][CLIENT_CAPABILITIES_META_KEY]
    asks = {"sampling": SAMPLE, "elicitation": ELICIT}
    requests = {name: ask for name, ask in asks.items() if name in declared}
    return {"resultType": "input_required", "inputRequests": requests}


constant("a.dotted.name", text("dots"))
constant("long_" * 20, text("long"))
constant("test_simple_text", text("plain"))
constant("test_logging_tool", text("plain"))
constant("test_image_content", {"content": [IMAGE]})
constant("test_audio_content", {"content": [IMAGE | {"type": "audio", "mimeType": "audio/wav"}]})
constant("test_embedded_resource", {"content": [RESOURCE]})
constant("test_multiple_content_types", {"content": [*text("a")["content"], IMAGE, RESOURCE]})
constant("test_error_handling", text("It failed.") | {"isError": True})
constant("json_schema_2020_12_tool", text("plain"), **RICH_SCHEMA)
asking("test_streaming_elicitation", {"user_name": ELICIT})
for ending, rounds in {
    "elicitation": [{"user_name": ELICIT}],
    "sampling": [{"capital_question": SAMPLE}],
    "list_roots": [{"client_roots": ROOTS}],
    "request_state": [{"confirm": ELICIT}],
    "tampered_state": [{"confirm": ELICIT}],
    "multiple_inputs": [{"user_name": ELICIT, "greeting": SAMPLE, "client_roots": ROOTS}],
    "multi_round": [{"step1": ELICIT}, {"step2": ELICIT}],
}.items():
    asking(f"test_input_required_result_{ending}", *rounds)


async def list_tools(ctx, params):
    start = int(params.cursor or 0) if params else 0
    more = {"nextCursor": str(start + PAGE)} if start + PAGE < len(TOOLS) else {}
    tools = [listed for listed, _ in TOOLS.values()][start : start + PAGE]
    return {"tools": tools, "ttlMs": 0, "cacheScope": "private", "resultType": "complete", **more}


async def call_tool(ctx, params):
    return {"resultType": "complete"} | await TOOLS[params.name][1](ctx, params)


class Events(EventStore):
    def __init__(self):
        self._events = []

    async def store_event(self, stream_id, message):
        self._events.append((stream_id, message))
        return str(len(self._events))

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self._events[int(last_event_id) - 1][0]
        for number, (each, message) in enumerate(self._events, 1):
            if number > int(last_event_id) and each == stream and message:
                await send_callback(EventMessage(message, str(number)))
        return stream


if __name__ == "__main__":
    server = Server("sdk", on_list_tools=list_tools, on_call_tool=call_tool)
    server.get_tool_input_schema = lambda name: TOOLS[name][0]["inputSchema"]
    app = server.streamable_http_app(event_store=Events(), retry_interval=100)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sys.stdout.write(f"listening on http://127.0.0.1:{listener.getsockname()[1]}\n")
    sys.stdout.flush()
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])
