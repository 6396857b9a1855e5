"""The routes that read prompts and generate nothing: /v1/embeddings, /v1/rerank and /v2/rerank.

Equal inputs get equal unit vectors, and nearness means nothing. A rerank score is the number of
words that a pair has in common.
"""

import base64
import math
import struct
from hashlib import shake_128
from typing import Annotated, Any, Literal

import msgspec
from sanic import HTTPResponse

from fairgate.toolkit.engine.api.exchange import Body, Exchange, Json, Refusal, read_prompts
from fairgate.toolkit.engine.api.sampling import counts, heading
from fairgate.toolkit.engine.job import Job
from fairgate.toolkit.engine.prompts import content_tokens

_DIMENSIONS = 384
_NULL_IN_USAGE = dict.fromkeys(["prompt_tokens_details", "completion_tokens_details"])


class EmbeddingsBody(Body, kw_only=True):
    input: str | list[Any]
    priority: int = 0
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, msgspec.Meta(ge=1, le=_DIMENSIONS)] | None = None


async def embeddings(exchange: Exchange) -> HTTPResponse:
    body = exchange.parse(EmbeddingsBody)
    prompts = read_prompts(body.input, "input")
    job = exchange.job(body, prompts, None, body.priority)  # vLLM reads no priority header here
    return await exchange.answer(job, lambda: _embeddings_answer(job, body, prompts))


def _embeddings_answer(job: Job, body: EmbeddingsBody, prompts: list[list[str]]) -> Json:
    return heading(job, "embd", "list") | {
        "data": [
            {"index": index, "object": "embedding", "embedding": _embedding(prompt, body)}
            for index, prompt in enumerate(prompts)
        ],
        "usage": counts(job.usage().prompt, 0) | _NULL_IN_USAGE,
    }


def _embedding(prompt: list[str], body: EmbeddingsBody) -> str | tuple[float, ...]:
    size = body.dimensions or _DIMENSIONS
    vector = [byte - 127.5 for byte in shake_128("".join(prompt).encode()).digest(size)]
    norm = math.hypot(*vector)
    packed = struct.pack(f"<{size}f", *(value / norm for value in vector))
    if body.encoding_format == "base64":
        return base64.b64encode(packed).decode()
    return struct.unpack(f"<{size}f", packed)


class Parts(msgspec.Struct):
    content: list[Json]


class RerankBody(Body, kw_only=True):
    query: str | Parts
    documents: str | Parts | list[str | Parts]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    priority: int = 0


async def rerank(exchange: Exchange) -> HTTPResponse:
    body = exchange.parse(RerankBody)
    documents = body.documents if isinstance(body.documents, list) else [body.documents]
    if not documents:
        raise Refusal("At least one document is needed.", "documents")
    query = _tokens(body.query)
    pairs = [[*query, "<pair>", *_tokens(each)] for each in documents]
    job = exchange.job(body, pairs, None, body.priority)  # vLLM reads no priority header here
    return await exchange.answer(job, lambda: _rerank_answer(job, body, documents))


def _tokens(item: str | Parts) -> list[str]:
    return content_tokens(item.content if isinstance(item, Parts) else item)


def _words(item: str | Parts) -> set[str]:
    return {token.strip(" .,?!").lower() for token in _tokens(item)}


def _rerank_answer(job: Job, body: RerankBody, documents: list[str | Parts]) -> Json:
    asked, tokens = _words(body.query), job.usage().prompt
    results: list[Json] = [
        {
            "index": index,
            "document": {
                "text": None if isinstance(each, Parts) else each,
                "multi_modal": each.content if isinstance(each, Parts) else None,
            },
            "relevance_score": float(len(asked & _words(each))),
        }
        for index, each in enumerate(documents)
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    return {
        "id": f"score-{job.id}",
        "model": job.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "results": results[: body.top_n or None],
    }
