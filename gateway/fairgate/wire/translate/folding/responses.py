"""Events of the Responses API, whose last one repeats the whole answer."""

from collections.abc import Iterator

from fairgate.wire.json import Object
from fairgate.wire.translate.clients.responses_events import item_events, responses_counts
from fairgate.wire.translate.folding.base import StreamFolder
from fairgate.wire.usage import Usage


class ResponsesFolder(StreamFolder):
    def __init__(self) -> None:
        self._items: list[Object] = []
        self._response: Object | None = None

    def add(self, event: Object) -> None:
        if event["type"] == "response.output_item.done":
            self._items.append(event["item"])
        elif event["type"] in ("response.completed", "response.incomplete"):
            self._response = event["response"]

    def answer(self, usage: Usage) -> Object:
        if (response := self._response) is None:
            raise ValueError("the response has not ended")
        # Some servers do not repeat the items.
        output = response.get("output") or self._items
        return response | {
            "output": output,
            "usage": response.get("usage") or responses_counts(usage),
        }

    @staticmethod
    def unfold(answer: Object) -> Iterator[Object]:
        empty: Object = {"output": [], "usage": None, "incomplete_details": None}
        opening = answer | empty | {"status": "in_progress"}
        events = [
            {"type": f"response.{name}", "response": opening} for name in ("created", "in_progress")
        ]
        for index, item in enumerate(answer["output"]):
            events += item_events(item, index)
        status = "incomplete" if answer.get("status") == "incomplete" else "completed"
        events.append({"type": f"response.{status}", "response": answer})
        return (event | {"sequence_number": n} for n, event in enumerate(events))

    @staticmethod
    def ended_well(answer: Object) -> bool:
        reason = (answer.get("incomplete_details") or {}).get("reason")
        return answer["status"] == "completed" or reason in ("max_output_tokens", "content_filter")
