"""Answers of the Gemini API. A chunk of a stream has the shape of a whole answer."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from fairgate.translate import failures
from fairgate.translate.neutral import Arguments, Called, Piece, Said, Sealed
from fairgate.translate.providers.base import Decoder
from fairgate.translate.seals import ON_CALL, ON_TEXT, Seal
from fairgate.wire import faults
from fairgate.wire.json import Object, encode
from fairgate.wire.usage import Count, Usage

_FILTERS = (
    "SAFETY RECITATION BLOCKLIST PROHIBITED_CONTENT SPII MODEL_ARMOR "
    "IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION"
)
_REASONS = {"STOP": "stop", "MAX_TOKENS": "length"} | dict.fromkeys(
    _FILTERS.split(), "content_filter"
)


class _Call(Struct):
    name: str
    args: Object | None = None
    id: str = ""


class _Part(Struct, rename="camel"):
    text: str = ""
    thought: bool = False
    thought_signature: str = ""
    function_call: _Call | None = None
    inline_data: object = None


class _Content(Struct):
    parts: list[_Part] = []


class _Candidate(Struct, rename="camel"):
    content: _Content | None = None
    finish_reason: str = ""


class _Feedback(Struct, rename="camel"):
    block_reason: str = ""


class Counts(Struct, rename="camel"):
    prompt_token_count: Count | None = None
    tool_use_prompt_token_count: Count = 0
    cached_content_token_count: Count = 0
    candidates_token_count: Count = 0
    thoughts_token_count: Count = 0


class _Chunk(Struct, rename="camel"):
    candidates: list[_Candidate] = []
    prompt_feedback: _Feedback | None = None
    usage_metadata: Counts | None = None
    error: object = None


_decode = msgspec.json.Decoder(_Chunk | list[_Chunk]).decode


class GeminiDecoder(Decoder):
    has_final_event = False  # the counts may follow the finish reason

    def event(self, data: bytes) -> Iterator[Piece]:
        chunk = _decode(data)
        if isinstance(chunk, list) or chunk.error:
            raise failures.in_stream(data)
        if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
            self.reason = "content_filter"
        for candidate in chunk.candidates[:1]:
            for part in candidate.content.parts if candidate.content else ():
                yield from self._part(part)
            if reason := candidate.finish_reason:
                self.reason = _REASONS.get(reason, reason)
                yield from self._end_thought()
        if (counts := chunk.usage_metadata) and counts.prompt_token_count is not None:
            prompt = counts.prompt_token_count + counts.tool_use_prompt_token_count
            output = counts.candidates_token_count + counts.thoughts_token_count
            cached = min(counts.cached_content_token_count, prompt)
            self.usage = Usage(prompt, output, cached, estimated=self.reason is None)
            self.reasoning_tokens = counts.thoughts_token_count

    def _part(self, part: _Part) -> Iterator[Piece]:
        signature = part.thought_signature
        if part.inline_data:
            raise faults.broken("it answered with media, which this API cannot carry")
        if part.thought and part.text:
            yield self._muse(part.text)
        if call := part.function_call:
            yield from self._end_thought()
            seal = Seal(self._issuer, ON_CALL, signature) if signature else None
            yield Called(call.id, call.name, seal)
            yield Arguments(encode(call.args or {}).decode())
            return
        if signature:
            self._unsigned = None
            yield Sealed(Seal(self._issuer, ON_TEXT, signature))
        if part.text and not part.thought:
            yield from self._end_thought()
            yield Said(part.text)
