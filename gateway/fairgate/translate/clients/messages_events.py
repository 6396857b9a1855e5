"""Answers of the Messages API."""

import re
from collections.abc import Iterator

from fairgate.translate.clients.base import Encoder, Ending
from fairgate.translate.neutral import Arguments, Called, Mused, Piece, Said, Sealed
from fairgate.translate.seals import ON_TEXT, Seal
from fairgate.wire.json import Object

_NOT_IN_IDS = re.compile(r"[^A-Za-z0-9_-]")
_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
}


def block_event(step: str, index: int, **members: object) -> Object:
    return {"type": f"content_block_{step}", "index": index, **members}


class MessagesEncoder(Encoder):
    _index = -1
    _open = ""  # the type of the block that is open

    def open(self) -> Iterator[Object]:
        message: Object = {
            "id": f"msg_{self._heading.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._heading.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            # Most providers count at the end, and `message_delta` restates these.
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        yield {"type": "message_start", "message": message}

    def write(self, piece: Piece) -> Iterator[Object]:
        match piece:
            case Said(text):
                yield from self._enter("text", text="")
                yield self._delta("text_delta", text=text)
            case Mused(text):
                yield from self._enter("thinking", thinking="", signature="")
                yield self._delta("thinking_delta", thinking=text)
            case Sealed(seal) if seal.kind != ON_TEXT or self._has_room_for_thought():
                yield from self._sign(seal)
            case Called(call_id, name, seal):
                if seal:
                    yield from self._sign(seal)
                yield from self._leave()
                call_id, name = _NOT_IN_IDS.sub("_", call_id), self._tools.find(name).name
                yield from self._enter("tool_use", id=call_id, name=name, input={})
            case Arguments(text):
                yield self._delta("input_json_delta", partial_json=text)

    def close(self, ending: Ending) -> Iterator[Object]:
        yield from self._leave()
        usage = ending.usage
        counts = {
            "input_tokens": usage.prompt - usage.cached - usage.cache_write,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": usage.cache_write,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": ending.reasoning_tokens},
        }
        delta = {"stop_reason": _REASONS.get(ending.reason, ending.reason), "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": counts}
        yield {"type": "message_stop"}

    def _has_room_for_thought(self) -> bool:
        """Agents take the last block for the reply, and other programs the first.

        Gemini does without the signature of a text.
        """
        return self._open == "thinking" or (self._thinking and self._open != "text")

    def _sign(self, seal: Seal) -> Iterator[Object]:
        yield from self._enter("thinking", thinking="", signature="")
        yield self._delta("signature_delta", signature=str(seal))
        yield from self._leave()

    def _enter(self, kind: str, **members: object) -> Iterator[Object]:
        if self._open != kind:
            yield from self._leave()
            self._open = kind
            self._index += 1
            yield block_event("start", self._index, content_block={"type": kind, **members})

    def _delta(self, kind: str, **members: str) -> Object:
        return block_event("delta", self._index, delta={"type": kind, **members})

    def _leave(self) -> Iterator[Object]:
        if self._open:
            self._open = ""
            yield block_event("stop", self._index)
