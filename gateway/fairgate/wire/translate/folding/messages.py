"""Events of the Messages API."""

from collections.abc import Iterator

from fairgate.wire.json import Object, encode
from fairgate.wire.translate.arguments import INVALID_JSON, as_object
from fairgate.wire.translate.clients.messages import block_event
from fairgate.wire.translate.folding.base import StreamFolder, grow, overlay, tied
from fairgate.wire.usage import Usage

_TEXTS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}
_ENDING = ("stop_reason", "stop_sequence", "stop_details")
_REASONS = ("end_turn", "stop_sequence", "tool_use", "max_tokens", "refusal")


class MessagesFolder(StreamFolder):
    def __init__(self) -> None:
        self._message: Object = {}
        self._blocks: dict[int, Object] = {}
        self._inputs: dict[int, list[str]] = {}
        self._stopped = False

    def add(self, event: Object) -> None:
        match event.pop("type"):
            case "message_start":
                self._message = event["message"]
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                self._add_delta(event["index"], event["delta"])
            case "message_delta":
                overlay(self._message.setdefault("usage", {}), event.pop("usage", None) or {})
                overlay(self._message, event.pop("delta") | event)
            case "message_stop":
                self._stopped = True

    def _add_delta(self, index: int, delta: Object) -> None:
        block, kind = self._blocks[index], delta["type"]
        if name := _TEXTS.get(kind):
            grow(block, name, delta[name])
        elif kind == "input_json_delta":
            self._inputs.setdefault(index, []).append(delta["partial_json"])
        elif kind == "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        else:
            raise ValueError("a delta is of an unknown kind")

    def answer(self, usage: Usage) -> Object:
        if not self._stopped:
            raise ValueError("the message has not stopped")
        content = []
        for index, block in sorted(self._blocks.items()):
            if text := "".join(self._inputs.get(index, ())):
                block["input"] = as_object(text)
                if block["input"] is None:
                    # As Anthropic does, a whole answer leaves out a call that was cut short.
                    if self._message.get("stop_reason") == "max_tokens":
                        continue
                    block["input"] = {INVALID_JSON: text}
            content.append(tied(block))
        return self._message | {"content": content}

    @staticmethod
    def unfold(answer: Object) -> Iterator[Object]:
        ending = {name: answer[name] for name in _ENDING if name in answer}
        usage = answer.get("usage") or {}
        opening: Object = {
            "content": [],
            "usage": usage | {"output_tokens": 0},
            **dict.fromkeys(ending),
        }
        yield {"type": "message_start", "message": answer | opening}
        for index, block in enumerate(answer["content"]):
            deltas = [*_take_deltas(block)]
            yield block_event("start", index, content_block=block)
            yield from (block_event("delta", index, delta=delta) for delta in deltas)
            yield block_event("stop", index)
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    @staticmethod
    def ended_well(answer: Object) -> bool:
        botched = any(INVALID_JSON in block.get("input", ()) for block in answer["content"])
        return answer["stop_reason"] in _REASONS and not botched


def _take_deltas(block: Object) -> Iterator[Object]:
    """Empties the block of what deltas carry."""
    if block["type"] == "text" and block.get("citations"):
        yield from ({"type": "citations_delta", "citation": each} for each in block["citations"])
        block["citations"] = []
    if block["type"] in ("text", "thinking"):
        for kind, name in _TEXTS.items():
            if block.get(name):
                yield {"type": kind, name: block[name]}
                block[name] = ""
    elif block["type"].endswith("tool_use"):
        yield {"type": "input_json_delta", "partial_json": encode(block["input"]).decode()}
        block["input"] = {}
