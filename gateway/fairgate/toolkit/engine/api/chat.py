"""POST /v1/chat/completions"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from sanic import HTTPResponse

from fairgate.toolkit.engine.api.exchange import (
    Exchange,
    Json,
    Positive,
    Refusal,
    forced_call,
    random_id,
)
from fairgate.toolkit.engine.api.sampling import FINGERPRINT, SamplingBody, counts, heading, reply
from fairgate.toolkit.engine.job import Choice, Job, Token
from fairgate.toolkit.engine.prompts import render_chat
from fairgate.toolkit.engine.script import AnswerSpec

_NULL_IN_MESSAGE = dict.fromkeys(["refusal", "annotations", "audio", "function_call", "reasoning"])
_NULL_IN_CHOICE = dict.fromkeys(["logprobs", "stop_reason", "token_ids", "routed_experts"])
_NULL_PROMPT = dict.fromkeys(["prompt_token_ids", "prompt_text"])
_NULL_IN_ANSWER = _NULL_PROMPT | dict.fromkeys(
    ["service_tier", "prompt_logprobs", "kv_transfer_params", "ec_transfer_params", "metrics"]
)


class Message(msgspec.Struct):
    role: str
    content: str | list[Any] | None = None
    tool_calls: list[Json] | None = None


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class Tool(msgspec.Struct):
    function: Function


class ChatBody(SamplingBody, kw_only=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None


async def chat(exchange: Exchange) -> HTTPResponse | None:
    body = exchange.parse(ChatBody)
    if body.chat_template or (body.chat_template_kwargs or {}).get("chat_template"):
        raise Refusal("This engine does not trust a chat template sent with a request.")
    turns = [(each.role, [each.content, each.tool_calls]) for each in body.messages]
    prompt = render_chat(turns, body.tools)
    job = exchange.job(
        body, [prompt], _answer_spec(body), exchange.priority(body.priority), body.n or 1
    )
    answer = _Answer(job, body, exchange.settings.prompt_details)
    return await reply(
        exchange,
        body,
        job,
        whole=answer.whole,
        head=heading(job, "chatcmpl", "chat.completion.chunk"),
        chunks=answer.chunks,
        final_usage=answer.final_usage,
    )


def _answer_spec(body: ChatBody) -> AnswerSpec:
    schemas = {tool.function.name: tool.function.parameters for tool in body.tools or ()}
    tool, schema = None, body.answer_schema()
    if isinstance(body.tool_choice, Tool):
        tool, schema = forced_call(schemas, body.tool_choice.function.name)
    elif body.tool_choice == "required":
        tool, schema = forced_call(schemas)
    limit = body.max_completion_tokens or body.max_tokens
    return AnswerSpec(limit, body.min_tokens, body.ignore_eos, schema, tool)


class _Answer:
    def __init__(self, job: Job, body: ChatBody, prompt_details: bool) -> None:
        self._job = job
        self._body = body
        self._prompt_details = prompt_details
        self._roles_sent = False

    def whole(self) -> Json:
        usage = self.final_usage()
        details = usage.get("prompt_tokens_details")
        usage["prompt_tokens_details"] = details and details | {"multimodal_tokens": None}
        return heading(self._job, "chatcmpl", "chat.completion") | {
            "choices": [self._whole_choice(choice) for choice in self._job.choices],
            "system_fingerprint": FINGERPRINT,
            "usage": usage | {"completion_tokens_details": None},
            **_NULL_IN_ANSWER,
        }

    def final_usage(self) -> Json:
        usage = self._job.usage()
        details = {"cached_tokens": usage.cache_read, "created_cache_tokens": usage.cache_written}
        extra = {"prompt_tokens_details": details} if self._prompt_details else {}
        return counts(usage.prompt, usage.output) | extra

    def chunks(self, token: Token) -> Iterator[tuple[int, Json]]:
        # Roles go out with the first token, so a stream that waits in the queue is silent.
        if not self._roles_sent:
            self._roles_sent = True
            for choice in self._job.choices:
                part = _part(choice, {"role": "assistant", "content": ""})
                yield 0, {"choices": [part], **_NULL_PROMPT}
        deltas = list(_deltas(token))
        for delta in deltas:
            part = _part(token.choice, delta) | {"token_ids": None}
            if token.last and delta is deltas[-1]:
                part |= {"finish_reason": self._finish_reason(token.choice), "stop_reason": None}
            yield token.number, {"choices": [part]}

    def _whole_choice(self, choice: Choice) -> Json:
        script = choice.script
        message: Json = {"role": "assistant", "content": script.content, **_NULL_IN_MESSAGE}
        if script.completes_call:
            message["tool_calls"] = [_call({"name": script.tool, "arguments": script.output})]
        reason = self._finish_reason(choice)
        return {
            "index": choice.index,
            "message": message,
            "finish_reason": reason,
            **_NULL_IN_CHOICE,
        }

    def _finish_reason(self, choice: Choice) -> str:
        # A call to a tool that the client named ends with a plain "stop".
        if choice.script.completes_call and self._body.tool_choice == "required":
            return "tool_calls"
        return choice.script.finish_reason


def _part(choice: Choice, delta: Json) -> Json:
    return {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}


def _call(function: Json) -> Json:
    return {"id": f"chatcmpl-tool-{random_id()}", "type": "function", "function": function}


def _deltas(token: Token) -> Iterator[Json]:
    tool = token.choice.script.tool
    if tool is None:
        yield {"content": token.text}
        return
    if token.number == 1:
        yield {"content": None, "tool_calls": [_call({"name": tool}) | {"index": 0}]}
    yield {"content": None, "tool_calls": [{"index": 0, "function": {"arguments": token.text}}]}
    if token.last:
        yield {}
