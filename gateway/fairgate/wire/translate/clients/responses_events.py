"""Writes answers of the Responses API, as events that open, fill and close each output item."""

from collections.abc import Iterator

from fairgate.wire.json import Object
from fairgate.wire.translate.arguments import FreeText, as_object
from fairgate.wire.translate.clients.base import Encoder, Ending, Heading
from fairgate.wire.translate.neutral import (
    ArgumentsDelta,
    CallStart,
    Piece,
    SignatureDelta,
    TextDelta,
    ThoughtDelta,
    Toolbox,
)
from fairgate.wire.translate.seals import Seal
from fairgate.wire.usage import Usage

# By the type of a part or an item: the family of its events, and the member that they fill.
_TEXTS = {
    "output_text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
    "summary_text": ("reasoning_summary_text", "text"),
    "reasoning_text": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_PARTS = {"summary": "reasoning_summary_part", "content": "content_part"}
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


def item_added(item: Object, index: int) -> Object:
    empty: Object = {name: [] for name in _PARTS if item.get(name)}
    if item["type"] in _TEXTS:
        empty[_TEXTS[item["type"]][1]] = ""
    if item.get("status"):
        empty["status"] = "in_progress"
    return {"type": "response.output_item.added", "output_index": index, "item": item | empty}


def item_done(item: Object, index: int) -> Object:
    return {"type": "response.output_item.done", "output_index": index, "item": item}


class _ItemText:
    """Writes the events of one text: a part in the item's list `list_name`, or the item's own."""

    def __init__(self, item: Object, index: int, list_name: str = "", place: int = 0) -> None:
        self._holder: Object = item[list_name][place] if list_name else item
        self._family, self._member = _TEXTS.get(self._holder["type"], ("", ""))
        self._part = _PARTS.get(list_name)
        self._address = {"item_id": item.get("id"), "output_index": index}
        if list_name:
            self._address[f"{list_name}_index"] = place
        self._more: Object = {"logprobs": []} if self._family == "output_text" else {}

    @property
    def text(self) -> str:
        return self._holder.get(self._member) or ""

    def fill(self, text: str) -> None:
        self._holder[self._member] = text

    def open(self) -> Iterator[Object]:
        if self._part:
            empty = {self._member: ""} if self._member else {}
            yield self._event(f"{self._part}.added", part=self._holder | empty)

    def delta(self, text: str) -> Iterator[Object]:
        if self._family and text:
            yield self._event(f"{self._family}.delta", delta=text, **self._more)

    def close(self) -> Iterator[Object]:
        if self._family:
            yield self._event(f"{self._family}.done", **{self._member: self.text}, **self._more)
        if self._part:
            yield self._event(f"{self._part}.done", part=self._holder)

    def _event(self, name: str, **members: object) -> Object:
        return {"type": f"response.{name}", **self._address, **members}


def item_events(item: Object, index: int) -> Iterator[Object]:
    """Yields all the events of an item that is already whole."""
    yield item_added(item, index)
    places = [(list_name, n) for list_name in _PARTS for n in range(len(item.get(list_name) or ()))]
    for list_name, place in places or [("", 0)]:
        text = _ItemText(item, index, list_name, place)
        yield from text.open()
        yield from text.delta(text.text)
        yield from text.close()
    yield item_done(item, index)


def response_object(heading: Heading, status: str, **members: object) -> Object:
    return {
        "id": f"resp_{heading.request_id}",
        "object": "response",
        "created_at": heading.created,
        "model": heading.model,
        "status": status,
        "error": None,
        "incomplete_details": None,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": None,
        **members,
    }


def responses_counts(usage: Usage, reasoning_tokens: int = 0) -> Object:
    cache = {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write}
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": cache,
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": usage.prompt + usage.completion,
    }


class ResponsesEncoder(Encoder):
    def __init__(self, heading: Heading, tools: Toolbox, *, thinking: bool) -> None:
        super().__init__(heading, tools, thinking=thinking)
        self._output: list[Object] = []
        self._open = ""  # the type of the item that is open
        self._text: _ItemText | None = None
        self._pieces: list[str] = []
        self._free_text: FreeText | None = None

    def open(self) -> Iterator[Object]:
        for name in ("response.created", "response.in_progress"):
            yield {"type": name, "response": response_object(self._heading, "in_progress")}

    def write(self, piece: Piece) -> Iterator[Object]:
        match piece:
            case TextDelta(text):
                if self._open != "message":
                    part = {"type": "output_text", "text": "", "annotations": []}
                    yield from self._enter("message", "content", role="assistant", content=[part])
                yield from self._add(text)
            case ThoughtDelta(text):
                if self._open != "reasoning":
                    summary = [{"type": "summary_text", "text": ""}]
                    yield from self._enter("reasoning", "summary", summary=summary)
                yield from self._add(text)
            case SignatureDelta(seal):
                yield from self._sign(seal)
            case CallStart(_, _, seal):
                if seal:
                    yield from self._sign(seal)
                yield from self._call(piece)
            case ArgumentsDelta(text):
                yield from self._add(self._free_text.feed(text) if self._free_text else text)

    def close(self, ending: Ending) -> Iterator[Object]:
        whole = ending.reason in ("stop", "tool_calls")
        status = "completed" if whole else "incomplete"
        yield from self._leave(status)
        reason = "max_output_tokens" if ending.reason == "length" else ending.reason
        response = response_object(
            self._heading,
            status,
            output=self._output,
            incomplete_details=None if whole else {"reason": reason},
            usage=responses_counts(ending.usage, ending.reasoning_tokens),
        )
        yield {"type": f"response.{status}", "response": response}

    def _sign(self, seal: Seal) -> Iterator[Object]:
        if self._open != "reasoning":
            yield from self._enter("reasoning", summary=[])
        self._output[-1]["encrypted_content"] = str(seal)
        yield from self._leave()

    def _call(self, call: CallStart) -> Iterator[Object]:
        tool = self._tools.find(call.name)
        named = {"call_id": call.id, "name": tool.name}
        named |= {"namespace": tool.namespace} if tool.namespace else {}
        if tool.form == "function":
            yield from self._enter("function_call", "", **named, arguments="")
        elif tool.form == "custom":
            yield from self._enter("custom_tool_call", "", **named, input="")
            self._free_text = FreeText()
        else:
            yield from self._enter(
                "tool_search_call", call_id=call.id, execution="client", arguments={}
            )

    def _enter(self, kind: str, list_name: str = "", **members: object) -> Iterator[Object]:
        yield from self._leave()
        index = len(self._output)
        item_id = f"{_PREFIXES.get(kind, 'tsc')}_{self._heading.request_id}_{index}"
        item = {"id": item_id, "type": kind, "status": "in_progress", **members}
        self._output.append(item)
        self._open, self._text = kind, _ItemText(item, index, list_name)
        yield item_added(item, index)
        yield from self._text.open()

    def _add(self, text: str) -> Iterator[Object]:
        assert self._text is not None
        self._pieces.append(text)
        yield from self._text.delta(text)

    def _leave(self, status: str = "completed") -> Iterator[Object]:
        if self._text is None:
            return
        if self._free_text:
            yield from self._add(self._free_text.rest())
        item, text = self._output[-1], "".join(self._pieces)
        if self._open == "tool_search_call":
            item["arguments"] = as_object(text) or {}
        elif text:
            self._text.fill(text)
        item["status"] = status
        yield from self._text.close()
        yield item_done(item, len(self._output) - 1)
        self._open, self._text, self._pieces, self._free_text = "", None, [], None
