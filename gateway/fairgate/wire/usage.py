"""Token counts, and how each API reports them."""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import astuple, replace

from fairgate.wire.json import Object

BYTES_PER_TOKEN = 4
AUDIO_TOKENS_PER_SECOND = 100  # as vLLM counts Whisper's input
STANDARD = "default"  # the tier that a model's plain prices are for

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
    cache_write_1h: int = 0  # the part of `cache_write` that is kept for an hour or longer
    audio_prompt: int = 0  # the part of `prompt` that is sound, and that no cache served
    audio_completion: int = 0
    searches: int = 0  # of the web, by the provider
    tier: str = ""  # as `tier_name` gives it; empty if the answer names none
    region: str = ""
    passes: "tuple[Usage, ...]" = ()  # the parts of these counts, if the model ran several times


class _Lifetimes(Struct, gc=False):
    ephemeral_1h_input_tokens: Count | None = None  # Anthropic
    ttl_12h_tokens: Count | None = None  # OpenAI


class _Details(Struct, frozen=True, gc=False):
    """The breakdown of a prompt or of an output."""

    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    created_cache_tokens: Count | None = None  # vLLM's name for cache writes on chat
    cache_write_tokens_details: _Lifetimes | None = None
    audio_tokens: Count | None = None
    reasoning_tokens: Count | None = None


_NO_DETAILS = _Details()
_NULL = Raw(b"null")


class _Chat(Struct, gc=False):
    prompt_tokens: Count
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: Raw = _NULL  # read apart, so that rubbish there spoils nothing else
    prompt_cache_hit_tokens: Count | None = None  # DeepSeek
    cached_tokens: Count | None = None  # Together
    num_cached_tokens: Count | None = None  # Mistral
    prompt_audio_seconds: float | None = None  # Mistral, whose audio tokens are only in the total

    def total(self) -> Usage:
        prompt, completion = self.prompt_tokens, self.completion_tokens or 0
        read = self.prompt_tokens_details or _NO_DETAILS
        wrote = _read(_DETAILS, self.completion_tokens_details) or _NO_DETAILS
        audio = read.audio_tokens or 0
        # OpenAI counts reasoning inside the completion, and xAI beside it. The total tells which.
        if self.total_tokens is None:
            reasoning = wrote.reasoning_tokens or 0
            completion += reasoning if reasoning > completion else 0
        elif (rest := self.total_tokens - prompt - completion) > 0:
            if self.prompt_audio_seconds:
                prompt, audio = prompt + rest, rest
            elif self.completion_tokens is None and not wrote.reasoning_tokens:
                prompt += rest  # embeddings
            else:
                completion += min(rest, wrote.reasoning_tokens or rest)
        hits = self.prompt_cache_hit_tokens or self.cached_tokens or self.num_cached_tokens
        cached = min(read.cached_tokens or hits or 0, prompt)
        written = read.cache_write_tokens or read.created_cache_tokens or 0
        lifetimes = read.cache_write_tokens_details
        return Usage(
            prompt,
            completion,
            cached,
            min(written, prompt - cached),
            cache_write_1h=(lifetimes.ttl_12h_tokens or 0) if lifetimes else 0,
            audio_prompt=audio,
            audio_completion=wrote.audio_tokens or 0,
        )


class _Responses(Struct, gc=False):
    """The first fields of `_Chat`, in its order, under the names of the Responses API."""

    input_tokens: Count
    output_tokens: Count
    total_tokens: Count | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: Raw = _NULL


class _Pass(Struct, gc=False):
    """Anthropic's token counts, of a whole answer or of one of its iterations."""

    type: str | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_creation: _Lifetimes | None = None

    def tokens(self) -> Usage:
        cached = self.cache_read_input_tokens or 0
        written = self.cache_creation_input_tokens or 0
        hourly = self.cache_creation.ephemeral_1h_input_tokens if self.cache_creation else 0
        prompt, completion = (self.input_tokens or 0) + cached + written, self.output_tokens or 0
        return Usage(prompt, completion, cached, written, cache_write_1h=hourly or 0)


class _ServerTools(Struct, gc=False):
    web_search_requests: Count | None = None


class MessagesUsage(_Pass, gc=False):
    """Anthropic's counts. In a stream they are running totals, restated field by field."""

    iterations: list[_Pass] | None = None
    server_tool_use: _ServerTools | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None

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
        # Only `speed` says that an answer was not fast: fast ones have the standard service tier.
        tier = tier_name(self.service_tier)
        if self.speed and self.speed != "standard":
            tier = self.speed
        elif tier in ("", STANDARD):
            tier = STANDARD if self.speed else ""
        return replace(
            self._of_iterations(self.iterations) if self.iterations else self.tokens(),
            searches=(self.server_tool_use or _ServerTools()).web_search_requests or 0,
            tier=tier,
            region=self.inference_geo or "",
        )

    def _of_iterations(self, iterations: list[_Pass]) -> Usage:
        """Adds up the iterations. The top-level counts repeat those that wrote the answer."""
        answering = [each.tokens() for each in iterations if each.type in _ANSWERING]
        if not answering or sum(each.completion for each in answering) < (self.output_tokens or 0):
            answering = [self.tokens()]  # the list is not complete
        passes = (
            *(each.tokens() for each in iterations if each.type not in _ANSWERING),
            *answering,
        )
        return Usage(
            sum(each.prompt for each in passes),
            sum(each.completion for each in passes),
            sum(each.cached for each in passes),
            sum(each.cache_write for each in passes),
            cache_write_1h=sum(each.cache_write_1h for each in passes),
            passes=passes,
        )


_ANSWERING = (None, "message", "fallback_message")
# OpenAI reports "priority" for a request that says "fast".
_TIER_NAMES = {"auto": "", "unspecified": "", "fast": "priority"} | dict.fromkeys(
    ("standard", "standard_only", "on_demand"), STANDARD
)
_TIER = msgspec.json.Decoder(str | None)
_DETAILS = msgspec.json.Decoder(_Details | None)
_CHAT = msgspec.json.Decoder(_Chat)
_RESPONSES = msgspec.json.Decoder(_Responses)
_MESSAGES = msgspec.json.Decoder(MessagesUsage)
T = TypeVar("T")


def tier_name(service_tier: str | None) -> str:
    """The name under which a `service_tier` is priced. Empty if it leaves the tier open."""
    return _TIER_NAMES.get(service_tier, service_tier) if service_tier else ""


def at_tier(usage: Usage, service_tier: Raw | None) -> Usage:
    """Adds the tier that OpenAI's APIs report beside the usage."""
    name = _read(_TIER, service_tier)
    return replace(usage, tier=tier_name(name)) if name else usage


def chat_usage(raw: Raw | None) -> Usage | None:
    """Reads the usage of chat, completions or embeddings. None if it is missing or invalid."""
    counts = _read(_CHAT, raw)
    return counts.total() if counts else None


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
    return _Chat(*astuple(counts)).total()


def messages_usage(raw: Raw | None) -> Usage | None:
    counts = _read(_MESSAGES, raw)
    return counts.total() if counts else None


def _read(decoder: "msgspec.json.Decoder[T]", raw: Raw | None) -> T | None:
    try:
        return None if raw is None else decoder.decode(raw)
    except (msgspec.DecodeError, RecursionError):
        return None
