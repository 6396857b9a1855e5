"""What chat and plain completions have in common."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import Literal

import msgspec
from sanic import HTTPResponse

from fairgate.toolkit.engine.api.exchange import (
    DONE,
    Body,
    Exchange,
    Json,
    Positive,
    Refusal,
    data_event,
    format_schema,
)
from fairgate.toolkit.engine.job import Job, Token
from fairgate.toolkit.engine.runner import VERSION

FINGERPRINT = f"vllm-{VERSION}"
_VOCABULARY = 200_000


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class NamedSchema(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None


class SamplingBody(Body, kw_only=True):
    n: Positive | None = None
    priority: int = 0
    min_tokens: int = 0
    ignore_eos: bool = False
    temperature: float | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    allowed_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        if self.stream_options and not self.stream:
            raise Refusal("stream_options needs `stream` to be true.", "stream_options")

    def answer_schema(self) -> Json | None:
        if self.response_format is None:
            return None
        named = self.response_format.json_schema
        return format_schema(self.response_format.type, named.schema if named else None)


def heading(job: Job, prefix: str, kind: str) -> Json:
    return {"id": f"{prefix}-{job.id}", "object": kind, "created": job.created, "model": job.model}


def counts(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}


async def reply(
    exchange: Exchange,
    body: SamplingBody,
    job: Job,
    *,
    whole: Callable[[], Json],
    head: Json,
    chunks: Callable[[Token], Iterable[tuple[int, Json]]],
    final_usage: Callable[[], Json],
) -> HTTPResponse | None:
    """Answer with `whole`, or with a stream whose chunks all start with `head`.

    `chunks` gives the chunks for one token, each with its choice's output count so far.
    """
    late_error = exchange.rank_error() or _vocabulary_error(body)
    if not body.stream:
        if late_error:
            raise late_error
        return await exchange.answer(job, whole)
    if late_error:
        await exchange.fail_in_stream(data_event(late_error.openai_shape()) + DONE)
    else:
        options = body.stream_options or StreamOptions()
        await exchange.stream(job, _events(job, options, head, chunks, final_usage))
    return None


async def _events(
    job: Job,
    options: StreamOptions,
    head: Json,
    chunks: Callable[[Token], Iterable[tuple[int, Json]]],
    final_usage: Callable[[], Json],
) -> AsyncIterator[bytes]:
    async for token in job.tokens():
        for output, chunk in chunks(token):
            if options.include_usage and options.continuous_usage_stats:
                so_far = counts(token.choice.sequence.prompt_tokens, output)
                chunk["usage"] = so_far | {"completion_tokens_details": None}
            if not options.include_usage and chunk["choices"][0]["finish_reason"]:
                chunk["system_fingerprint"] = FINGERPRINT
            yield data_event(head | chunk)
    if options.include_usage:
        last = {"choices": [], "usage": final_usage(), "system_fingerprint": FINGERPRINT}
        yield data_event(head | last)
    yield DONE


def _vocabulary_error(body: SamplingBody) -> Refusal | None:
    if all(0 <= token < _VOCABULARY for token in body.allowed_token_ids or ()):
        return None
    return Refusal("allowed_token_ids has an id outside the vocabulary.", "allowed_token_ids")
