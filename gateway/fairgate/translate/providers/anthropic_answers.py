"""Answers of Anthropic's Messages API."""

from collections.abc import Iterator

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from fairgate.translate import failures
from fairgate.translate.neutral import Arguments, Called, Mused, Piece, Said, Sealed
from fairgate.translate.providers.base import Decoder, reasoning_tokens
from fairgate.translate.seals import REDACTED, SIGNATURE, Seal, checksum
from fairgate.wire.json import Object, encode
from fairgate.wire.usage import MessagesUsage

_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}


class _Block(Struct):
    """A content block, or a delta of one."""

    type: str = ""
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    data: str = ""
    id: str = ""
    name: str = ""
    input: Object | None = None
    partial_json: str = ""
    stop_reason: str | None = None


class _Message(Struct):
    content: list[_Block]
    stop_reason: str | None = None
    usage: Raw = Raw(b"null")


class _Event(Struct):
    type: str
    message: _Message | None = None
    content_block: _Block | None = None
    delta: _Block | None = None
    usage: Raw = Raw(b"null")


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_message = msgspec.json.Decoder(_Message).decode


class AnthropicDecoder(Decoder):
    def __init__(self, issuer: str) -> None:
        super().__init__(issuer)
        self._counts = MessagesUsage()
        self._thought: list[str] = []
        self._signature = ""
        self._in_call = False

    def event(self, data: bytes) -> Iterator[Piece]:
        event = _decode_event(data)
        if event.type == "error":
            raise failures.in_stream(data)
        if event.type == "message_start" and event.message:
            self._count(event.message.usage, final=False)
        elif event.type == "message_delta" and event.delta:
            self._stop(event.delta.stop_reason, event.usage)
        elif event.type == "message_stop":
            self.done = True
        elif event.type == "content_block_stop":
            yield from self._end_block()
        elif block := event.content_block or event.delta:
            yield from self._block(block)

    def whole(self, body: bytes) -> Iterator[Piece]:
        message = _decode_message(body)
        for block in message.content:
            yield from self._block(block)
            yield from self._end_block()
        self._stop(message.stop_reason, message.usage)
        self.done = True

    def _block(self, block: _Block) -> Iterator[Piece]:
        self._signature += block.signature or ""
        self.held += len(block.signature or "")
        if block.text:
            yield Said(block.text)
        elif block.thinking:
            self._thought.append(block.thinking)
            yield Mused(block.thinking)
        elif block.type == "redacted_thinking":
            yield Sealed(Seal(self._issuer, REDACTED, block.data))
        elif block.type == "tool_use":
            self._in_call = True
            yield Called(block.id, block.name)
            if block.input:
                yield Arguments(encode(block.input).decode())
        elif block.partial_json and self._in_call:
            yield Arguments(block.partial_json)

    def _end_block(self) -> Iterator[Piece]:
        if self._signature:
            check = checksum("".join(self._thought))
            yield Sealed(Seal(self._issuer, SIGNATURE, self._signature, check))
        self._thought, self._signature, self._in_call = [], "", False

    def _stop(self, reason: str | None, usage: Raw) -> None:
        self.reason = _REASONS.get(reason, reason) if reason else self.reason
        self._count(usage, final=True)

    def _count(self, raw: Raw, *, final: bool) -> None:
        has_output = self._counts.restate(raw)
        if total := self._counts.total():
            self.usage = replace(total, estimated=not (final and has_output))
        if has_output:
            self.reasoning_tokens = reasoning_tokens(raw) or self.reasoning_tokens
