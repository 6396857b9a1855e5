"""POST /v1/rerank and /v2/rerank. A score is the number of words that a pair has in common."""

from typing import Annotated

import msgspec
from sanic import HTTPResponse

from fairgate.sim.engine.api.errors import Refusal
from fairgate.sim.engine.api.exchange import Body, Exchange, Json
from fairgate.sim.engine.job import Job
from fairgate.sim.engine.prompts import content_tokens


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
    return await exchange.answer(job, lambda: _whole(job, body, documents))


def _tokens(item: str | Parts) -> list[str]:
    return content_tokens(item.content if isinstance(item, Parts) else item)


def _words(item: str | Parts) -> set[str]:
    return {token.strip(" .,?!").lower() for token in _tokens(item)}


def _whole(job: Job, body: RerankBody, documents: list[str | Parts]) -> Json:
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
