"""POST /v1/messages and /v1/messages/count_tokens"""

from collections.abc import AsyncIterator
from typing import Literal

import msgspec
from sanic import HTTPResponse

from fairgate.toolkit.engine.api.exchange import (
    Body,
    Exchange,
    Json,
    Positive,
    forced_call,
    format_schema,
    json_response,
    named_event,
    random_id,
)
from fairgate.toolkit.engine.job import Job
from fairgate.toolkit.engine.prompts import render_chat
from fairgate.toolkit.engine.script import AnswerSpec, Script


class Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class Tool(msgspec.Struct):
    name: str
    description: str | None = None
    input_schema: Json | None = None


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""


class OutputFormat(msgspec.Struct):
    schema: Json | None = None


class OutputConfig(msgspec.Struct):
    format: OutputFormat | None = None


class Conversation(Body, kw_only=True):
    model: str
    messages: list[Message]
    system: str | list[Json] | None = None
    tools: list[Tool] | None = None

    def prompt(self) -> list[str]:
        system = [("system", self.system)] if self.system else []
        turns = [(each.role, each.content) for each in self.messages]
        return render_chat([*system, *turns], self.tools)


class MessagesBody(Conversation, kw_only=True):
    max_tokens: Positive
    stream: bool | None = False
    temperature: float | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None


async def count_tokens(exchange: Exchange) -> HTTPResponse:
    count = len(exchange.parse(Conversation).prompt())
    return json_response(
        {"input_tokens": count, "context_management": {"original_input_tokens": count}}
    )


async def messages(exchange: Exchange) -> HTTPResponse | None:
    body = exchange.parse(MessagesBody)
    # This body has no priority field in vLLM; only the header counts.
    job = exchange.job(body, [body.prompt()], _answer_spec(body), exchange.priority(0))
    prompt_details = exchange.settings.prompt_details
    late_error = exchange.rank_error()
    if not body.stream:
        if late_error:
            raise late_error
        return await exchange.answer(job, lambda: _whole(job, prompt_details))
    if late_error:
        late_error.kind = "internal_error"
        await exchange.fail_in_stream(named_event(late_error.messages_shape()))
    else:
        await exchange.stream(job, _events(job, prompt_details))
    return None


def _answer_spec(body: MessagesBody) -> AnswerSpec:
    choice = body.tool_choice
    if choice and choice.type in ("any", "tool"):
        schemas = {tool.name: tool.input_schema for tool in body.tools or ()}
        tool, schema = forced_call(schemas, choice.name if choice.type == "tool" else None)
        return AnswerSpec(body.max_tokens, schema=schema, tool=tool)
    if body.output_config and (wanted := body.output_config.format):
        return AnswerSpec(body.max_tokens, schema=format_schema("json_schema", wanted.schema))
    return AnswerSpec(body.max_tokens)


def _head(job: Job) -> Json:
    return {"id": f"chatcmpl-{job.id}", "type": "message", "role": "assistant", "model": job.model}


def _tool_use(script: Script, arguments: object) -> Json:
    call_id = f"chatcmpl-tool-{random_id()}"
    return {"type": "tool_use", "id": call_id, "name": script.tool, "input": arguments}


def _stop_reason(script: Script) -> str:
    if script.finish_reason == "length":
        return "max_tokens"
    return "tool_use" if script.completes_call else "end_turn"


def _usage(job: Job, prompt_details: bool) -> Json:
    usage = job.usage()
    if not prompt_details:
        return {"input_tokens": usage.prompt, "output_tokens": usage.output}
    return {
        "input_tokens": usage.prompt - usage.cache_read - usage.cache_written,
        "output_tokens": usage.output,
        "cache_creation_input_tokens": usage.cache_written,
        "cache_read_input_tokens": usage.cache_read,
    }


def _whole(job: Job, prompt_details: bool) -> Json:
    script = job.choices[0].script
    if script.completes_call:
        block = _tool_use(script, msgspec.Raw(script.output.rstrip()))
    else:
        block = {"type": "text", "text": script.content}
    usage = _usage(job, prompt_details)
    return _head(job) | {"content": [block], "stop_reason": _stop_reason(script), "usage": usage}


async def _events(job: Job, prompt_details: bool) -> AsyncIterator[bytes]:
    script = job.choices[0].script
    kind, key = ("input_json_delta", "partial_json") if script.tool else ("text_delta", "text")
    async for token in job.tokens():
        if token.number == 1:
            yield _opening(job, script)
        delta = {"type": kind, key: token.text}
        yield named_event({"type": "content_block_delta", "delta": delta, "index": 0})
    yield named_event({"type": "content_block_stop", "index": 0})
    ending = {"stop_reason": _stop_reason(script), "stop_sequence": None}
    yield named_event(
        {"type": "message_delta", "delta": ending, "usage": _usage(job, prompt_details)}
    )
    yield named_event({"type": "message_stop"})


def _opening(job: Job, script: Script) -> bytes:
    # The whole prompt counts as input here. Only the last event splits off the cached part.
    usage = {"input_tokens": job.usage().prompt, "output_tokens": 0}
    message: Json = _head(job) | {
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": usage,
    }
    block = _tool_use(script, {}) if script.tool else {"type": "text", "text": ""}
    start = named_event({"type": "message_start", "message": message})
    return start + named_event({"type": "content_block_start", "content_block": block, "index": 0})
