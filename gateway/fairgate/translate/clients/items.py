"""The events that open, fill and close one output item of the Responses API."""

from collections.abc import Iterator

from fairgate.wire.json import Object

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


def item_added(item: Object, index: int) -> Object:
    empty: Object = {name: [] for name in _PARTS if item.get(name)}
    if item["type"] in _TEXTS:
        empty[_TEXTS[item["type"]][1]] = ""
    if item.get("status"):
        empty["status"] = "in_progress"
    return {"type": "response.output_item.added", "output_index": index, "item": item | empty}


def item_done(item: Object, index: int) -> Object:
    return {"type": "response.output_item.done", "output_index": index, "item": item}


class Slot:
    """One text of an item: a part in its list `shelf`, or else the item's own."""

    def __init__(self, item: Object, index: int, shelf: str = "", place: int = 0) -> None:
        self._holder: Object = item[shelf][place] if shelf else item
        self._family, self._member = _TEXTS.get(self._holder["type"], ("", ""))
        self._part = _PARTS.get(shelf)
        self._address = {"item_id": item.get("id"), "output_index": index}
        if shelf:
            self._address[f"{shelf}_index"] = place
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
    yield item_added(item, index)
    places = [(shelf, n) for shelf in _PARTS for n in range(len(item.get(shelf) or ()))]
    for shelf, place in places or [("", 0)]:
        slot = Slot(item, index, shelf, place)
        yield from slot.open()
        yield from slot.delta(slot.text)
        yield from slot.close()
    yield item_done(item, index)
