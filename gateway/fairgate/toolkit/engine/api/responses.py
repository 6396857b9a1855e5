"""POST /v1/responses, with vLLM's response store turned off."""

from collections.abc import AsyncIterator
from itertools import count
from typing import Literal

import msgspec
from sanic import HTTPResponse

from fairgate.toolkit.engine.api.exchange import (
    Body,
    Exchange,
    Json,
    Positive,
    Refusal,
    forced_call,
    format_schema,
    named_event,
    random_id,
)
from fairgate.toolkit.engine.job import Job
from fairgate.toolkit.engine.prompts import render_chat
from fairgate.toolkit.engine.script import AnswerSpec, Script


class MessageItem:
    """An output item of text, whole and as events."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._id = f"msg_{random_id()}"

    def whole(self) -> Json:
        return self._item("completed", [_text_part(self._script.content, None)])

    def opening(self) -> list[Json]:
        return [
            _item_event("added", self._item("in_progress", [])),
            self._event("content_part.added", part=_text_part("", [])),
        ]

    def delta(self, text: str) -> Json:
        return self._event("output_text.delta", delta=text, logprobs=[])

    def closing(self) -> list[Json]:
        text = self._script.content
        return [
            self._event("output_text.done", text=text, logprobs=[]),
            self._event("content_part.done", part=_text_part(text, None)),
            _item_event("done", self.whole()),
        ]

    def _item(self, status: str, content: list[Json]) -> Json:
        fixed = {"type": "message", "role": "assistant", "phase": None}
        return {"id": self._id, "status": status, "content": content, **fixed}

    def _event(self, name: str, **fields: object) -> Json:
        return _event(name, item_id=self._id, content_index=0, **fields)


class CallItem:
    """An output item that calls a function, whole and as events."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._id = f"fc_{random_id()}"
        self._call_id = f"chatcmpl-tool-{random_id()}"

    def whole(self) -> Json:
        return self._item("completed", self._script.output)

    def opening(self) -> list[Json]:
        return [_item_event("added", self._item("in_progress", ""))]

    def delta(self, text: str) -> Json:
        return _event("function_call_arguments.delta", item_id=self._id, delta=text)

    def closing(self) -> list[Json]:
        call = {"item_id": self._id, "name": self._script.tool, "arguments": self._script.output}
        return [_event("function_call_arguments.done", **call), _item_event("done", self.whole())]

    def _item(self, status: str, arguments: str) -> Json:
        return {
            "type": "function_call",
            "id": self._id,
            "call_id": self._call_id,
            "name": self._script.tool,
            "arguments": arguments,
            "status": status,
            **dict.fromkeys(["async", "caller", "namespace"]),
        }


def _text_part(text: str, logprobs: list[Json] | None) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _event(kind: str, /, **fields: object) -> Json:
    return {"type": f"response.{kind}", "output_index": 0, **fields}


def _item_event(stage: str, item: Json) -> Json:
    return _event(f"output_item.{stage}", item=item)


_NULL_IN_TOOL = dict.fromkeys(
    ["allowed_callers", "async", "defer_loading", "description", "output_schema", "strict"]
)
_ALWAYS_THE_SAME: Json = {
    "object": "response",
    "background": False,
    "service_tier": "auto",
    "truncation": "disabled",
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    **dict.fromkeys(["max_tool_calls", "previous_response_id", "prompt", "top_logprobs"]),
    **dict.fromkeys(["kv_transfer_params", "ec_transfer_params"]),
    **dict.fromkeys(["input_messages", "output_messages"]),
}


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None


class TextConfig(msgspec.Struct):
    format: TextFormat | None = None


class ResponsesBody(Body, kw_only=True):
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    ignore_eos: bool = False
    priority: int = 0
    stream: bool | None = False
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    text: TextConfig | None = None
    previous_response_id: str | None = None
    # These are only echoed.
    metadata: Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Json | None = None
    temperature: float | None = None
    top_p: float | None = None
    user: str | None = None


async def responses(exchange: Exchange) -> HTTPResponse | None:
    body = exchange.parse(ResponsesBody)
    if body.previous_response_id is not None:
        message = f"No response is stored under the id '{body.previous_response_id}'."
        raise Refusal(message, "response_id", status=404, kind="invalid_request_error")
    job = exchange.job(body, [_prompt(body)], _answer_spec(body), exchange.priority(body.priority))
    answer = _Answer(job, body, exchange.settings.context_length)
    if not body.stream:
        return await exchange.answer(job, answer.whole)
    await exchange.stream(job, answer.events())
    return None


def _prompt(body: ResponsesBody) -> list[str]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    system = [("system", body.instructions)] if body.instructions else []
    turns = [(str(item.get("role", "tool")), item) for item in items]
    return render_chat([*system, *turns], body.tools)


def _answer_spec(body: ResponsesBody) -> AnswerSpec:
    functions = [tool for tool in body.tools or () if tool.get("type") == "function"]
    schemas = {str(tool.get("name")): tool.get("parameters") for tool in functions}
    tool, schema = None, None
    if isinstance(body.tool_choice, dict) and body.tool_choice.get("type") == "function":
        tool, schema = forced_call(schemas, body.tool_choice.get("name", ""))
    elif body.tool_choice == "required":
        tool, schema = forced_call(schemas)
    elif body.text and body.text.format:
        schema = format_schema(body.text.format.type, body.text.format.schema)
    return AnswerSpec(body.max_output_tokens, 0, body.ignore_eos, schema, tool)


def _echo(body: ResponsesBody) -> Json:
    tools = body.tools or []
    return {
        "instructions": body.instructions,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "reasoning": body.reasoning,
        "temperature": 1.0 if body.temperature is None else body.temperature,
        "text": body.text,
        "tool_choice": (body.tool_choice or "auto") if tools else "none",
        "tools": [
            _NULL_IN_TOOL | tool if tool.get("type") == "function" else tool for tool in tools
        ],
        "top_p": 1.0 if body.top_p is None else body.top_p,
        "user": body.user,
    }


def _usage(job: Job) -> Json:
    usage = job.usage()
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {
            "cached_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_written,
            "input_tokens_per_turn": [],
            "cached_tokens_per_turn": [],
        },
        "output_tokens": usage.output,
        "output_tokens_details": {
            "reasoning_tokens": 0,
            "tool_output_tokens": 0,
            "output_tokens_per_turn": [],
            "tool_output_tokens_per_turn": [],
        },
        "total_tokens": usage.prompt + usage.output,
    }


class _Answer:
    def __init__(self, job: Job, body: ResponsesBody, context_length: int) -> None:
        self._job = job
        self._script = script = job.choices[0].script
        is_call = script.tool is not None if body.stream else script.completes_call
        self._item = CallItem(script) if is_call else MessageItem(script)
        self._begun: Json = {
            "id": f"resp_{random_id()}",
            "created_at": job.created,
            "model": job.model,
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "max_output_tokens": body.max_output_tokens or context_length - job.usage().prompt,
            **_echo(body),
            **_ALWAYS_THE_SAME,
        }

    def whole(self) -> Json:
        cut = self._script.finish_reason == "length"
        return self._begun | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item.whole()],
            "usage": _usage(self._job),
        }

    async def events(self) -> AsyncIterator[bytes]:
        numbers = count()

        def send(*events: Json) -> bytes:
            return b"".join(
                named_event(each | {"sequence_number": next(numbers)}) for each in events
            )

        # These two go out even while the request waits in the queue.
        yield send({"type": "response.created", "response": self._begun})
        yield send({"type": "response.in_progress", "response": self._begun})
        async for token in self._job.tokens():
            if token.number == 1:
                yield send(*self._item.opening())
            yield send(self._item.delta(token.text))
        yield send(*self._item.closing())
        # vLLM 0.32 uses this name for an answer that was cut short, too.
        yield send({"type": "response.completed", "response": self.whole()})
