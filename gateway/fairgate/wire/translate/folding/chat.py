"""Chunks of the chat and completions APIs."""

from collections.abc import Iterator

from fairgate.wire.json import Object
from fairgate.wire.translate.arguments import is_next_call
from fairgate.wire.translate.folding.base import Rope, StreamFolder, grow, overlay, tied
from fairgate.wire.usage import Usage, chat_counts

# Any other string in a delta is a piece of a longer one.
_LABELS = ("role", "id", "type", "name", "format", "finish_reason", "stop_reason")
_REASONS = ("stop", "length", "tool_calls", "function_call", "content_filter")


def _merge(holder: Object, delta: Object) -> None:
    for name, value in delta.items():
        if isinstance(value, str) and name not in _LABELS:
            grow(holder, name, value)
        elif isinstance(value, dict):
            holder[name] = holder.get(name) or {}
            _merge(holder[name], value)
        elif isinstance(value, list):
            holder[name] = holder.get(name) or []
            _extend(holder[name], value, calls=name == "tool_calls")
        elif value not in (None, "") or name not in holder:
            holder[name] = value


def _extend(items: list[Object], more: list[Object], *, calls: bool) -> None:
    for item in more:
        index = item.get("index") if isinstance(item, dict) else None
        earlier = reversed(items) if calls or index is not None else ()
        same = next((old for old in earlier if old.get("index") == index), None)
        if same and not (calls and _is_next_call(item, same)):
            _merge(same, item)
        else:
            items.append(item)


def _is_next_call(delta: Object, last: Object) -> bool:
    name = (delta.get("function") or {}).get("name")
    arguments = (last.get("function") or {}).get("arguments") or ""
    pieces = arguments if isinstance(arguments, Rope) else [str(arguments)]
    return is_next_call(delta.get("id"), name, last.get("id"), pieces)


class ChatFolder(StreamFolder):
    def __init__(self) -> None:
        self._head: Object = {}
        self._choices: dict[int, Object] = {}

    def add(self, event: Object) -> None:
        choices = event.pop("choices")
        event.pop("obfuscation", None)  # padding
        if choices and not all(choice.get("finish_reason") for choice in choices):
            event.pop("usage", None)  # a running total
        overlay(self._head, event)
        for choice in choices:
            _merge(self._choices.setdefault(choice.get("index", 0), {}), choice)

    def answer(self, usage: Usage) -> Object:
        if not all(choice.get("finish_reason") for choice in self._choices.values() or [{}]):
            raise ValueError("a choice has not finished")
        return self.so_far(usage)

    def so_far(self, usage: Usage) -> Object:
        choices = [tied(self._choices[index]) for index in sorted(self._choices)]
        answer = self._head | {"choices": choices}
        answer["usage"] = answer.get("usage") or chat_counts(usage)
        for choice in choices:
            if "delta" in choice:
                answer["object"] = "chat.completion"
                choice["message"] = {"role": "assistant", "content": None} | choice.pop("delta")
                for call in choice["message"].get("tool_calls") or ():
                    call.pop("index", None)
        return answer

    @staticmethod
    def unfold(answer: Object) -> Iterator[Object]:
        head = {name: value for name, value in answer.items() if name != "usage"}
        if answer.get("object") == "chat.completion":
            head["object"] = "chat.completion.chunk"
        for choice in answer["choices"]:
            index = choice.get("index", 0)
            ending: Object
            if (message := choice.pop("message", None)) is None:
                content, ending = {"text": choice["text"]}, {"text": ""}
            else:
                for n, call in enumerate(message.get("tool_calls") or ()):
                    call["index"] = n
                content, ending = {"delta": message}, {"delta": {}}
            yield head | {"choices": [{"index": index, **content, "finish_reason": None}]}
            yield head | {"choices": [choice | ending]}
        if answer.get("usage"):
            yield head | {"choices": [], "usage": answer["usage"]}

    @staticmethod
    def ended_well(answer: Object) -> bool:
        return all(choice["finish_reason"] in _REASONS for choice in answer["choices"])
