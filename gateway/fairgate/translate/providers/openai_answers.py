"""Answers of OpenAI's chat API, and of servers that copy it."""

from collections.abc import Iterator

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from fairgate.translate import failures
from fairgate.translate.arguments import as_object, is_next_call
from fairgate.translate.neutral import Arguments, Called, Piece, Said
from fairgate.translate.providers.base import PIECE_BYTES, Decoder, reasoning_tokens
from fairgate.wire.json import Object, encode
from fairgate.wire.usage import chat_usage


class _Function(Struct):
    name: str | None = None
    arguments: str | Object | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Message(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: Raw = Raw(b"null")
    error: object = None


class _Pending(Struct):
    id: str
    name: str = ""
    arguments: list[str] = []


_decode = msgspec.json.Decoder(_Chunk).decode


class OpenAIDecoder(Decoder):
    """Calls may interleave. One is relayed as it comes; others wait until it is whole."""

    def __init__(self, issuer: str) -> None:
        super().__init__(issuer)
        self._by_index: dict[int | None, _Pending] = {}
        self._live: _Pending | None = None
        self._waiting: list[_Pending] = []
        self._late_text: list[str] = []
        self._refused = False

    def event(self, data: bytes) -> Iterator[Piece]:
        if data.startswith(b"[DONE]"):
            yield from self._finish()
        else:
            yield from self._chunk(data)

    def whole(self, body: bytes) -> Iterator[Piece]:
        yield from self._chunk(body)
        yield from self._finish()

    def _chunk(self, data: bytes) -> Iterator[Piece]:
        chunk = _decode(data)
        if chunk.error:
            raise failures.in_stream(data)
        usage = chat_usage(chunk.usage)
        if chunk.choices is None and usage is None:
            raise ValueError("a chunk has no choices")
        for choice in (chunk.choices or [])[:1]:
            self.reason = (
                choice.finish_reason or self.reason or ("stop" if choice.message else None)
            )
            if choice.message:
                for index, call in enumerate(choice.message.tool_calls or ()):
                    call.index = index
            yield from self._message(choice.message or choice.delta or _Message())
        if usage:
            self.usage, self.reasoning_tokens = usage, reasoning_tokens(chunk.usage)
        elif self.usage and chunk.choices and not self.reason:
            self.usage = replace(self.usage, estimated=True)  # not running totals after all

    def _message(self, message: _Message) -> Iterator[Piece]:
        thought = message.reasoning_content or message.reasoning
        if thought and not self._by_index:
            field = "reasoning_content" if message.reasoning_content else "reasoning"
            yield self._muse(thought, field)
        text = message.content or message.refusal
        self._refused |= bool(message.refusal)
        if text or message.tool_calls:
            yield from self._end_thought()
        if text and self._by_index:
            self._late_text.append(text)
            self.held += len(text)
        elif text:
            yield Said(text)
        for call in message.tool_calls or ():
            yield from self._call(call)

    def _call(self, call: _Call) -> Iterator[Piece]:
        function = call.function or _Function()
        pending = self._by_index.get(call.index)
        if pending is None or is_next_call(call.id, function.name, pending.id, pending.arguments):
            pending = self._by_index[call.index] = _Pending(call.id or "")
            self._waiting.append(pending)
            self.held += PIECE_BYTES + len(pending.id)
        named = bool(function.name and not pending.name)
        pending.name = pending.name or function.name or ""
        text = function.arguments or ""
        text = text if isinstance(text, str) else encode(text).decode()
        pending.arguments += [text] if text else []
        if pending is self._live:
            yield Arguments(text)
        elif named and self._waiting[0] is pending and self._live_is_whole():
            yield from self._start(self._waiting.pop(0))
        else:
            self.held += len(text) + (len(pending.name) if named else 0)

    def _live_is_whole(self) -> bool:
        return self._live is None or as_object("".join(self._live.arguments)) is not None

    def _start(self, call: _Pending) -> Iterator[Piece]:
        self._live = call
        yield Called(call.id, call.name)
        yield Arguments("".join(call.arguments))

    def _finish(self) -> Iterator[Piece]:
        # vLLM closes a stream with [DONE] even when it is shutting down under it.
        if self.reason in (None, "abort", "error"):
            raise failures.cut_short()
        yield from self._end_thought()
        for call in self._waiting:
            yield from self._start(call)
        if (text := "".join(self._late_text)).strip():
            yield Said(text)
        self.reason = "content_filter" if self._refused else self.reason
        self.done = True
