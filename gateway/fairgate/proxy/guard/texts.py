"""Finds the texts in a decoded request or answer, as slots through which they can be replaced."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from fairgate.infra.config.schema.guardrails import Unreadable
from fairgate.proxy.guard.plans import uncheckable
from fairgate.wire.endpoints import RESPONSES, Endpoint
from fairgate.wire.json import Object, encode
from fairgate.wire.translate.seals import is_carried


class TextSlot:
    """A place that holds a text: `holder[key]`.

    Anything but a string is read as one JSON document, with its keys and numbers.
    """

    __slots__ = ("holder", "key", "place", "role", "text")

    def __init__(self, holder: Any, key: str | int, role: str = "", place: str = "") -> None:
        self.holder = holder
        self.key = key
        self.role = role  # as classifiers are told; without one, they are not shown it
        self.place = place
        value = holder[key]
        if type(value) is not str:
            value = encode(value if isinstance(value, dict | list) else [value]).decode()
        self.text: str = value

    @property
    def is_thinking(self) -> bool:
        return self.key == "thinking" and self.holder.get("type") == "thinking"

    def put(self, text: str) -> None:
        self.text, old = text, self.holder[self.key]
        if type(old) is str:
            self.holder[self.key] = text
            return
        try:
            value = json.loads(text, object_pairs_hook=_with_every_key)
        except (ValueError, RecursionError):
            raise uncheckable("a mask would break a JSON value") from None
        self.holder[self.key] = value if isinstance(old, dict | list) else value[0]


class NameSlot(TextSlot):
    """The name of an object's member, as a text. It must come after its value's slot."""

    __slots__ = ()

    def __init__(self, holder: Object, name: str) -> None:
        self.holder, self.key, self.text, self.role, self.place = holder, name, name, "", ""

    def put(self, text: str) -> None:
        self.holder[text] = self.holder.pop(self.text)
        self.text = text


def _with_every_key(pairs: list[tuple[str, Any]]) -> Object:
    # Two addresses as keys both become [EMAIL].
    members: Object = {}
    for position, (name, value) in enumerate(pairs):
        members[f"{name} {position + 1}" if name in members else name] = value
    return members


MAX_TEXTS = 200_000
STRIPPED = "[Content that a guardrail cannot read was removed here.]"


def _names(*groups: str) -> frozenset[str]:
    return frozenset(" ".join(groups).split())


_CONVERSATIONS = {"system": "system", "instructions": "system"} | dict.fromkeys(
    ("messages", "input", "prompt", "query", "documents"), "user"
)
_SCHEMAS = _names("tools functions response_format text output_config structured_outputs")
# These steer the sampling, and their numbers are not shown to the model.
_TOKEN_IDS = _names("logit_bias stop_token_ids allowed_token_ids")
_NESTED = _names("content output summary tool_calls function function_call custom source")
# vLLM goes by a part's keys, whatever its type.
_MEDIA = {
    **dict.fromkeys(("image_url", "image_embeds", "image_pil"), "an image"),
    **dict.fromkeys(("audio", "audio_url", "audio_embeds", "input_audio"), "audio"),
    **dict.fromkeys(("file", "file_data", "file_id", "file_url"), "a file"),
    **dict.fromkeys(("video_url", "video_embeds"), "a video"),
    **dict.fromkeys(("uuid", "prompt_embeds", "multi_modal_data"), "media"),
}
_CALLS = ("function", "custom_tool", "local_shell", "shell", "apply_patch", "tool_search")
_RESULTS = _names("tool_result tool_search_output", *(f"{kind}_call_output" for kind in _CALLS))
_BY_THE_MODEL = _names("reasoning web_search_call", *(f"{kind}_call" for kind in _CALLS))
_READABLE = (_RESULTS | _BY_THE_MODEL) | _names(
    "message text input_text output_text refusal reasoning_text summary_text function custom",
    "thinking redacted_thinking tool_use tool_reference search_result document content",
    "additional_tools compaction",
)
# Only the provider that sealed them can open them, and no model reads them as they are.
_SEALED = {
    "thinking": "signature",
    "redacted_thinking": "data",
    "reasoning": "encrypted_content",
    "compaction": "encrypted_content",
}
_ROLES = {"system": "system", "developer": "system", "assistant": "assistant"} | dict.fromkeys(
    ("tool", "function"), "tool"
)
_IDS = _names("id call_id tool_call_id tool_use_id status")
_KNOWN_NAMES = (_READABLE | _NESTED | _IDS | set(_ROLES)) | _names(
    "user role type name arguments input"
)


class RequestTexts:
    """Collects the texts of a request, which are everywhere but for the exceptions named above.

    Conversations are walked, to tell roles apart and to notice what cannot be read. Any other value
    is read as one JSON document. `on_unreadable(what, place, fixed)` raises, or says whether to
    strip such content.
    """

    def __init__(
        self, endpoint: Endpoint, on_unreadable: Callable[[str, str, bool], Unreadable]
    ) -> None:
        self.slots: list[TextSlot] = []  # in the order in which an engine reads them
        self.others: list[TextSlot] = []  # what is not part of the conversation
        self.joined: list[list[TextSlot]] = []  # the text parts of each message that has several
        self.signed: list[tuple[list[Any], Object]] = []  # thinking blocks, with their lists
        self.stripped = False
        self._endpoint = endpoint
        self._on_unreadable = on_unreadable

    def read(self, fields: Object) -> None:
        for name, value in fields.items():
            is_known = name in self._endpoint.public or name in self._endpoint.extras
            if value is None or name in _TOKEN_IDS or (is_known and isinstance(value, int | float)):
                continue
            if name in _CONVERSATIONS:
                self._conversation(fields, name)
            elif name in _SCHEMAS:
                slots = self.slots if name == "tools" else self.others
                slots.append(TextSlot(fields, name, "system", name))
            elif name in _MEDIA:
                self._on_unreadable(_MEDIA[name], name, True)
            else:
                slot = TextSlot(fields, name, "", name)
                slot.role = "user" if " " in slot.text else ""  # a mere label is no message
                self.others.append(slot)

    def _conversation(self, fields: Object, name: str) -> None:
        items, role = fields[name], _CONVERSATIONS[name]
        if type(items) is not list:
            self._value(fields, name, role, name)
        elif role == "user" and items and type(items[0]) in (int, list):
            self._on_unreadable("token ids", name, True)
        elif role == "user":
            for index in range(len(items)):
                self._value(items, index, role, f"{name}[{index}]", is_turn=True)
        else:
            self._join(self._value(items, n, role, f"{name}[{n}]") for n in range(len(items)))

    def _join(self, texts: Iterable[TextSlot | None]) -> None:
        if len(parts := list(filter(None, texts))) > 1:
            self.joined.append(parts)

    def _value(
        self, holder: Any, key: str | int, role: str, place: str, *, is_turn: bool = False
    ) -> TextSlot | None:
        """Collects the texts of a value. Returns its slot if it is a string or a text part."""
        value = holder[key]
        if len(self.slots) + (len(value) if type(value) in (dict, list) else 0) > MAX_TEXTS:
            raise uncheckable(f"it has more than {MAX_TEXTS} texts")
        if type(value) is dict:
            return self._part(holder, key, role, place, is_turn)
        if type(value) is list:
            self._join(self._value(value, index, role, place) for index in range(len(value)))
        elif value:
            self.slots.append(TextSlot(holder, key, role, place))
            return self.slots[-1] if type(value) is str else None
        return None

    def _part(
        self, holder: Any, key: str | int, role: str, place: str, is_turn: bool
    ) -> TextSlot | None:
        part = holder[key]
        kind = str(part.get("type") or "")
        if kind in _RESULTS:
            role = "tool"
        elif is_turn:
            role = "assistant" if kind in _BY_THE_MODEL else _ROLES.get(str(part.get("role")), role)
        what = _unreadable(part, kind)
        if what and self._on_unreadable(what, place, False) == "strip":
            holder[key], self.stripped = self._stripped_note(role, is_turn), True
            return None
        if role == "tool" and not (kind or what or is_turn) and _is_record(part):
            self.slots.append(TextSlot(holder, key, role, place))
            return None
        if kind == "thinking" and part.get("signature") and type(holder) is list:
            self.signed.append((holder, part))
        sealed, text = _SEALED.get(kind), None
        for name, value in part.items():
            if (
                name == sealed
                or is_carried(name, value)
                or (what and (name in _MEDIA or name == "source"))
            ):
                continue
            if name in _NESTED and type(value) is not str:
                self._value(part, name, role, place)
            elif name in ("role", "type"):
                if value and not (type(value) is str and value in _KNOWN_NAMES):
                    self.slots.append(TextSlot(part, name, role, place))
            elif value and value is not True:
                self.slots.append(TextSlot(part, name, "" if name in _IDS else role, place))
                if name == "text" and type(value) is str:
                    text = self.slots[-1]
            if name not in _KNOWN_NAMES:
                self.slots.append(NameSlot(part, name))
        return text

    def _stripped_note(self, role: str, is_turn: bool) -> Object:
        if is_turn:
            return {"role": "assistant" if role == "assistant" else "user", "content": STRIPPED}
        if self._endpoint is not RESPONSES:
            return {"type": "text", "text": STRIPPED}
        return {"type": "output_text" if role == "assistant" else "input_text", "text": STRIPPED}


def _is_record(part: Object) -> bool:
    """Whether it is a tool's own data, with no further parts. Its keys may explain its values."""
    return not any(type(part.get(name)) in (dict, list) for name in _NESTED)


def _unreadable(part: Object, kind: str) -> str:
    """Names the content that guardrails cannot read, like "an image". Empty if they can."""
    if not _MEDIA.keys().isdisjoint(part):
        for name, what in _MEDIA.items():
            if part.get(name) is not None:
                return what
    source = part.get("source")
    if type(source) is dict and source.get("type") not in ("text", "content"):
        return "an image" if kind == "image" else "a document"
    # The type is not quoted, as nothing has checked it.
    return "a block of an unknown type" if kind and kind not in _READABLE else ""


# Log probabilities name every token, and vLLM's other extras are token ids or second copies.
_REMOVED = frozenset(
    (
        *("logprobs", "prompt_logprobs", "token_ids", "prompt_token_ids", "prompt_text", "audio"),
        *("routed_experts", "input_messages", "output_messages", "kv_transfer_params"),
        *("segments", "words"),  # of a transcript
    )
)
# The engine's own words, and what only the provider that sealed it can open.
_NOT_TEXT = frozenset(
    (
        *("id", "call_id", "item_id", "tool_use_id", "type", "object", "role", "model", "status"),
        *("finish_reason", "stop_reason", "system_fingerprint", "service_tier", "usage"),
        *("signature", "thought_signature", "encrypted_content", "obfuscation"),
    )
)
# A response repeats these from its request.
_ECHOED = frozenset(
    (
        *("instructions", "tools", "tool_choice", "text", "reasoning", "truncation", "metadata"),
        *("user", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    )
)
_ARGUMENTS = ("input", "arguments", "action", "operation")


def answer_slots(node: Object) -> list[TextSlot]:
    """The texts of an answer. It also removes the fields that spell a text out in another form."""
    slots: list[TextSlot] = []
    _walk(node, slots)
    return slots


def _walk(node: Any, slots: list[TextSlot]) -> None:
    is_object = type(node) is dict
    if is_object and node.get("type") == "redacted_thinking":
        return
    echoed = _ECHOED if is_object and node.get("object") == "response" else ()
    for key, value in node.items() if is_object else enumerate(node):
        if not value or key in _NOT_TEXT or key in echoed or is_carried(key, value):
            continue
        if key in _REMOVED:
            node[key] = [] if key == "logprobs" and type(value) is list else None
        elif type(value) is str or key in _ARGUMENTS:
            slots.append(TextSlot(node, key))
        elif type(value) in (dict, list):
            _walk(value, slots)
