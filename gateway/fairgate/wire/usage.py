"""Token counts, and how each API reports them."""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from fairgate.wire.json import Object

BYTES_PER_TOKEN = 4
AUDIO_TOKENS_PER_SECOND = 100  # as vLLM counts Whisper's input

# A count outside this range is an upstream's mistake, and must not reach a bill.
Count = Annotated[int, Meta(ge=0, lt=2**31)]


class Usage(Struct, frozen=True, gc=False):
    """One call's token counts. `prompt` includes `cached` and `cache_write`."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    cache_write: int = 0
    estimated: bool = False
    audio_seconds: int = 0  # a duration, which `prompt` then repeats in tokens
    cache_write_1h: int = 0  # the part of `cache_write` that is kept for an hour


class _Details(Struct, gc=False):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    created_cache_tokens: Count | None = None  # vLLM's name for cache writes on chat


class _Chat(Struct, gc=False):
    prompt_tokens: Count
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None


class _Responses(Struct, gc=False):
    input_tokens: Count
    output_tokens: Count
    input_tokens_details: _Details | None = None


class _Lifetimes(Struct, gc=False):
    ephemeral_1h_input_tokens: Count | None = None


class MessagesUsage(Struct, gc=False):
    """Anthropic's counts. In a stream they are running totals, restated field by field."""

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_creation: _Lifetimes | None = None

    def restate(self, raw: Raw | None) -> bool:
        later = _read(_MESSAGES, raw)
        if later is None:
            return False
        for name in self.__struct_fields__:
            if (count := getattr(later, name)) is not None:
                setattr(self, name, count)
        return later.output_tokens is not None

    def total(self) -> Usage | None:
        if self.input_tokens is None:
            return None
        cached = self.cache_read_input_tokens or 0
        written = self.cache_creation_input_tokens or 0
        hourly = self.cache_creation.ephemeral_1h_input_tokens if self.cache_creation else 0
        prompt, completion = self.input_tokens + cached + written, self.output_tokens or 0
        return Usage(prompt, completion, cached, written, cache_write_1h=hourly or 0)


_CHAT = msgspec.json.Decoder(_Chat)
_RESPONSES = msgspec.json.Decoder(_Responses)
_MESSAGES = msgspec.json.Decoder(MessagesUsage)
T = TypeVar("T")


def chat_usage(raw: Raw | None) -> Usage | None:
    """Reads the usage of chat, completions or embeddings. None if it is missing or invalid."""
    if (counts := _read(_CHAT, raw)) is None:
        return None
    return _usage(counts.prompt_tokens, counts.completion_tokens or 0, counts.prompt_tokens_details)


def chat_counts(usage: Usage, reasoning_tokens: int = 0) -> Object:
    cache = {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write}
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": cache,
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


def responses_usage(raw: Raw | None) -> Usage | None:
    if (counts := _read(_RESPONSES, raw)) is None:
        return None
    return _usage(counts.input_tokens, counts.output_tokens, counts.input_tokens_details)


def messages_usage(raw: Raw | None) -> Usage | None:
    counts = _read(_MESSAGES, raw)
    return counts.total() if counts else None


def _read(decoder: "msgspec.json.Decoder[T]", raw: Raw | None) -> T | None:
    try:
        return None if raw is None else decoder.decode(raw)
    except (msgspec.DecodeError, RecursionError):
        return None


def _usage(prompt: int, completion: int, details: _Details | None) -> Usage:
    if details is None:
        return Usage(prompt, completion)
    cached = min(details.cached_tokens or 0, prompt)
    written = details.cache_write_tokens or details.created_cache_tokens or 0
    return Usage(prompt, completion, cached, min(written, prompt - cached))
