"""The two kinds of output item in the Responses API, whole and as events."""

from fairgate.sim.engine.api.exchange import Json, random_id
from fairgate.sim.engine.script import Script


class MessageItem:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._id = f"msg_{random_id()}"

    def whole(self) -> Json:
        return self._item("completed", [_text_part(self._script.content, None)])

    def opening(self) -> list[Json]:
        return [
            _item_event("added", self._item("in_progress", [])),
            self._event("content_part.added", part=_text_part("", [])),
        ]

    def delta(self, text: str) -> Json:
        return self._event("output_text.delta", delta=text, logprobs=[])

    def closing(self) -> list[Json]:
        text = self._script.content
        return [
            self._event("output_text.done", text=text, logprobs=[]),
            self._event("content_part.done", part=_text_part(text, None)),
            _item_event("done", self.whole()),
        ]

    def _item(self, status: str, content: list[Json]) -> Json:
        fixed = {"type": "message", "role": "assistant", "phase": None}
        return {"id": self._id, "status": status, "content": content, **fixed}

    def _event(self, name: str, **fields: object) -> Json:
        return _event(name, item_id=self._id, content_index=0, **fields)


class CallItem:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._id = f"fc_{random_id()}"
        self._call_id = f"chatcmpl-tool-{random_id()}"

    def whole(self) -> Json:
        return self._item("completed", self._script.output)

    def opening(self) -> list[Json]:
        return [_item_event("added", self._item("in_progress", ""))]

    def delta(self, text: str) -> Json:
        return _event("function_call_arguments.delta", item_id=self._id, delta=text)

    def closing(self) -> list[Json]:
        call = {"item_id": self._id, "name": self._script.tool, "arguments": self._script.output}
        return [_event("function_call_arguments.done", **call), _item_event("done", self.whole())]

    def _item(self, status: str, arguments: str) -> Json:
        return {
            "type": "function_call",
            "id": self._id,
            "call_id": self._call_id,
            "name": self._script.tool,
            "arguments": arguments,
            "status": status,
            **dict.fromkeys(["async", "caller", "namespace"]),
        }


def _text_part(text: str, logprobs: list[Json] | None) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _event(kind: str, /, **fields: object) -> Json:
    return {"type": f"response.{kind}", "output_index": 0, **fields}


def _item_event(stage: str, item: Json) -> Json:
    return _event(f"output_item.{stage}", item=item)
