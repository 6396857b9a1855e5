"""OpenAI's embeddings API, served by Gemini or Ollama."""

import base64
import struct

import msgspec
from msgspec import Struct

from fairgate.wire.errors import ApiError
from fairgate.wire.json import Object
from fairgate.wire.translate.nodes import Node, untranslatable
from fairgate.wire.translate.providers.base import Request, Target, given
from fairgate.wire.translate.providers.gemini import Counts, model_path
from fairgate.wire.usage import Count, Usage

MAX_GEMINI_BATCH = 100


class _Vector(Struct):
    values: list[float]


class _Answer(Struct):
    embeddings: list[_Vector | list[float]]
    prompt_eval_count: Count | None = None
    counts: Counts | None = msgspec.field(name="usageMetadata", default=None)


_decode = msgspec.json.Decoder(_Answer).decode


class Embeddings:
    def __init__(self, request: Node, target: Target) -> None:
        if target.kind not in ("gemini", "ollama"):
            message = "This model does not serve this route."
            raise ApiError(404, "route_not_served", message, param="model")
        request.raw("model")
        request.refuse("messages")
        inputs = request.raw("input")
        texts = inputs if isinstance(inputs, list) else [inputs]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise untranslatable("input", "Input other than text, such as token ids,")
        self._count = len(texts)
        self._packed = request.one_of("encoding_format", ("float", "base64")) == "base64"
        build = _for_gemini if target.kind == "gemini" else _for_ollama
        self.request = build(texts, request.count("dimensions"), target)

    def answer(self, body: bytes, model: str, prompt_estimate: int) -> tuple[Object, Usage]:
        answer = _decode(body)
        if len(answer.embeddings) != self._count:
            raise ValueError("not one vector for each input")
        tokens = answer.counts.prompt_token_count if answer.counts else answer.prompt_eval_count
        usage = Usage(prompt_estimate, estimated=True) if tokens is None else Usage(tokens)
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(answer.embeddings)
        ]
        counts = {"prompt_tokens": usage.prompt, "total_tokens": usage.prompt}
        return {"object": "list", "model": model, "data": data, "usage": counts}, usage

    def _encoded(self, vector: _Vector | list[float]) -> str | list[float]:
        values = vector.values if isinstance(vector, _Vector) else vector
        if not self._packed:
            return values
        return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


def _for_gemini(texts: list[str], dimensions: int | None, target: Target) -> Request:
    if len(texts) > MAX_GEMINI_BATCH:
        raise untranslatable("input", f"A batch of more than {MAX_GEMINI_BATCH} texts")
    name = f"models/{target.model.removeprefix('models/')}"
    shared = given(model=name, outputDimensionality=dimensions)
    requests = [shared | {"content": {"parts": [{"text": text}]}} for text in texts]
    return Request(model_path(target, "batchEmbedContents"), {"requests": requests})


def _for_ollama(texts: list[str], dimensions: int | None, target: Target) -> Request:
    options = given(num_ctx=target.context_window or None)
    body = given(model=target.model, input=texts, dimensions=dimensions, options=options)
    return Request("/api/embed", body | {"truncate": False})
