"""Answers of the Responses API."""

from collections.abc import Iterator

from fairgate.translate.arguments import FreeText, as_object
from fairgate.translate.clients.base import Encoder, Ending, Heading
from fairgate.translate.clients.items import Slot, item_added, item_done
from fairgate.translate.neutral import Arguments, Called, Mused, Piece, Said, Sealed
from fairgate.translate.seals import Seal
from fairgate.translate.toolbox import Toolbox
from fairgate.wire.json import Object
from fairgate.wire.usage import Usage

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}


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
        self._slot: Slot | None = None
        self._texts: list[str] = []
        self._free_text: FreeText | None = None

    def open(self) -> Iterator[Object]:
        for name in ("response.created", "response.in_progress"):
            yield {"type": name, "response": response_object(self._heading, "in_progress")}

    def write(self, piece: Piece) -> Iterator[Object]:
        match piece:
            case Said(text):
                if self._open != "message":
                    part = {"type": "output_text", "text": "", "annotations": []}
                    yield from self._enter("message", "content", role="assistant", content=[part])
                yield from self._add(text)
            case Mused(text):
                if self._open != "reasoning":
                    summary = [{"type": "summary_text", "text": ""}]
                    yield from self._enter("reasoning", "summary", summary=summary)
                yield from self._add(text)
            case Sealed(seal):
                yield from self._sign(seal)
            case Called(_, _, seal):
                if seal:
                    yield from self._sign(seal)
                yield from self._call(piece)
            case Arguments(text):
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

    def _call(self, call: Called) -> Iterator[Object]:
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

    def _enter(self, kind: str, shelf: str = "", **members: object) -> Iterator[Object]:
        yield from self._leave()
        index = len(self._output)
        item_id = f"{_PREFIXES.get(kind, 'tsc')}_{self._heading.request_id}_{index}"
        item = {"id": item_id, "type": kind, "status": "in_progress", **members}
        self._output.append(item)
        self._open, self._slot = kind, Slot(item, index, shelf)
        yield item_added(item, index)
        yield from self._slot.open()

    def _add(self, text: str) -> Iterator[Object]:
        assert self._slot is not None
        self._texts.append(text)
        yield from self._slot.delta(text)

    def _leave(self, status: str = "completed") -> Iterator[Object]:
        if self._slot is None:
            return
        if self._free_text:
            yield from self._add(self._free_text.rest())
        item, text = self._output[-1], "".join(self._texts)
        if self._open == "tool_search_call":
            item["arguments"] = as_object(text) or {}
        elif text:
            self._slot.fill(text)
        item["status"] = status
        yield from self._slot.close()
        yield item_done(item, len(self._output) - 1)
        self._open, self._slot, self._texts, self._free_text = "", None, [], None
