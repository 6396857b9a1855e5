"""Answers of the chat and completions APIs."""

from collections.abc import Iterator

from fairgate.translate.clients.base import Encoder, Ending
from fairgate.translate.neutral import Arguments, Called, Mused, Piece, Said, Sealed
from fairgate.translate.seals import join_id
from fairgate.wire.json import Object
from fairgate.wire.usage import chat_counts


class ChatEncoder(Encoder):
    _prefix, _object = "chatcmpl", "chat.completion.chunk"
    _calls = 0
    _seals = 0
    _unsealed = 0  # characters of reasoning

    def open(self) -> Iterator[Object]:
        yield self._delta({"role": "assistant"})

    def write(self, piece: Piece) -> Iterator[Object]:
        match piece:
            case Said(text):
                yield self._delta({"content": text})
            case Mused(text):
                self._unsealed += len(text)
                yield self._delta({"reasoning_content": text})
            case Sealed(seal):
                # The text is not repeated here, where guardrails would not look for it.
                detail = {"index": self._seals, "type": "reasoning.encrypted", "data": str(seal)}
                yield self._delta({"reasoning_details": [detail | {"length": self._unsealed}]})
                self._seals += 1
                self._unsealed = 0
            case Called(call_id, name, seal):
                self._calls += 1
                function = {"name": self._tools.find(name).name, "arguments": ""}
                yield self._call(id=join_id(call_id, seal), type="function", function=function)
            case Arguments(text):
                yield self._call(function={"arguments": text})

    def close(self, ending: Ending) -> Iterator[Object]:
        yield self._delta({}, ending.reason)
        yield self._chunk([]) | {"usage": chat_counts(ending.usage, ending.reasoning_tokens)}

    def _call(self, **members: object) -> Object:
        return self._delta({"tool_calls": [{"index": self._calls - 1, **members}]})

    def _delta(self, delta: Object, reason: str | None = None) -> Object:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return self._chunk([choice])

    def _chunk(self, choices: list[Object]) -> Object:
        return {
            "id": f"{self._prefix}-{self._heading.request_id}",
            "object": self._object,
            "created": self._heading.created,
            "model": self._heading.model,
            "choices": choices,
        }


class CompletionsEncoder(ChatEncoder):
    _prefix, _object = "cmpl", "text_completion"

    def open(self) -> Iterator[Object]:
        yield from ()

    def write(self, piece: Piece) -> Iterator[Object]:
        if isinstance(piece, Said):
            yield from super().write(piece)

    def _delta(self, delta: Object, reason: str | None = None) -> Object:
        text = delta.get("content", "")
        return self._chunk([{"index": 0, "text": text, "logprobs": None, "finish_reason": reason}])
