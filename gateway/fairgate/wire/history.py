"""Reading a long conversation without decoding its texts, which is most of what it would cost.

The types below have no member that can name media, and they refuse unknown ones. So messages that
fit them hold nothing that the checks look for. Their keys are decoded and written anew like any
others, and only whole strings pass as they came. A request that does not fit is decoded whole.
"""

import re
from itertools import combinations
from typing import Any

from msgspec import UNSET, Raw, Struct, UnsetType, defstruct
from msgspec.json import Decoder

from fairgate.wire.endpoints import CHAT, MESSAGES
from fairgate.wire.json import (
    MAX_CONTAINERS,
    Object,
    check_utf_8,
    decode_request,
    encode,
    is_deeper,
)

MIN_BYTES = 16 * 1024
# No more brackets fit than a request may have.
MAX_BYTES = 2 * MAX_CONTAINERS
# Of what tools are called with. It leaves the whole well within `MAX_DEPTH`.
MAX_CALL_DEPTH = 64

_ABSENT = Raw()
_STRING_OR_NULL = b'"n'
_find_needless_escape = re.compile(rb"\\[u/]").search


class _Block(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    type: str
    id: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    input: Any = UNSET
    tool_use_id: str | UnsetType = UNSET
    text: Raw = _ABSENT
    content: Raw = _ABSENT
    is_error: bool | UnsetType = UNSET
    thinking: str | UnsetType = UNSET
    signature: str | UnsetType = UNSET
    cache_control: dict[str, str] | UnsetType = UNSET


class _Message(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    role: str
    name: str | UnsetType = UNSET
    tool_call_id: str | UnsetType = UNSET
    content: Raw = _ABSENT
    reasoning: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType | None = UNSET
    refusal: str | UnsetType | None = UNSET
    tool_calls: Any = UNSET


_OTHER_FIELDS = (CHAT.public | CHAT.extras | MESSAGES.public) - {"messages"}
_OTHER_FIELDS |= {"model", "stream", "stream_options", "store", "context_management"}
_Request = defstruct(
    "_Request",
    [("messages", list[_Message]), *((name, Raw, _ABSENT) for name in sorted(_OTHER_FIELDS))],
    forbid_unknown_fields=True,
    omit_defaults=True,
    gc=False,
)
_decode_request = Decoder(_Request).decode
_decode_blocks = Decoder(list[_Block]).decode


class History:
    """Raises `ValueError` for messages that do not fit."""

    def __init__(self, messages: list[_Message]) -> None:
        self.messages = messages
        self._blocks: list[_Block] = []
        self._open(self.messages)
        self._open(self._blocks[:])  # a tool's result may have blocks of its own, but no deeper
        calls = [message.tool_calls for message in self.messages if message.tool_calls]
        for block in self._blocks:
            for text in (block.text, block.content):
                if type(text) is Raw and text and memoryview(text)[0] not in _STRING_OR_NULL:
                    raise ValueError("a text is no string")
            if block.input:
                calls.append(block.input)
        if is_deeper(calls, MAX_CALL_DEPTH):
            raise ValueError("a call is nested deeply")

    def _open(self, holders: list[Any]) -> None:
        for holder in holders:
            if (content := holder.content) and memoryview(content)[0] not in _STRING_OR_NULL:
                holder.content = _decode_blocks(content)
                self._blocks += holder.content

    def drop_cache_markers(self) -> None:
        for block in self._blocks:
            block.cache_control = UNSET


class _Order:
    def __init__(self, shape: type[Struct]) -> None:
        self.names = names = shape.__struct_fields__
        self.kept = {some for size in range(len(names)) for some in combinations(names, size + 1)}


_MESSAGE_ORDER, _BLOCK_ORDER = _Order(_Message), _Order(_Block)


def put_in_order(items: list[Any], order: _Order = _MESSAGE_ORDER) -> None:
    """Gives decoded messages the order of keys that a `History` has.

    A conversation is then the same bytes whichever way it is read, and stays on its engine.
    """
    for place, item in enumerate(items):
        if type(item) is dict:
            if tuple(item) not in order.kept:
                items[place] = {name: item[name] for name in order.names if name in item} | item
            if type(content := item.get("content")) is list:
                put_in_order(content, _BLOCK_ORDER)


def decode_conversation(body: bytes) -> tuple[Object, History | None]:
    """As `decode_request`, but all messages after the first may be given apart."""
    # ASCII is decoded quickly. Escapes that stayed would swell the estimate, and an encoder that
    # is given to them shows it early.
    fits = MIN_BYTES <= len(body) <= MAX_BYTES and not body.isascii()
    if not fits or _find_needless_escape(body, 0, MIN_BYTES):
        return decode_request(body), None
    try:
        request: Any = _decode_request(body)
        history = History(request.messages)
        request.messages = [history.messages.pop(0)]
        check_utf_8(body)
    except (ValueError, LookupError, RecursionError):
        return decode_request(body), None
    return decode_request(encode(request)), history
