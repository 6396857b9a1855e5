"""POST /v1/embeddings. Equal inputs get equal unit vectors; nearness means nothing."""

import base64
import math
import struct
from hashlib import shake_128
from typing import Annotated, Any, Literal

import msgspec
from sanic import HTTPResponse

from fairgate.sim.engine.api.exchange import Body, Exchange, Json, read_prompts
from fairgate.sim.engine.api.sampling import counts, heading
from fairgate.sim.engine.job import Job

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
    return await exchange.answer(job, lambda: _whole(job, body, prompts))


def _whole(job: Job, body: EmbeddingsBody, prompts: list[list[str]]) -> Json:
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
