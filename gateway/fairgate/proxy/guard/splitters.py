"""Each API's events, as pieces of texts that grow and the events that stand between them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from fairgate.proxy.guard.texts import TextSlot, slots_of
from fairgate.wire.endpoints import MESSAGES, RESPONSES, Endpoint
from fairgate.wire.json import Object
from fairgate.wire.readers import Event
from fairgate.wire.translate.seals import is_carried

Key = tuple[object, ...]


class Piece(NamedTuple):
    key: Key
    text: str
    carrier: Callable[[str], Event]  # makes an event for any other piece of the same text


class End(NamedTuple):
    prefix: Key  # of the keys of the texts that are complete


class Whole(NamedTuple):
    event: Event
    slots: list[TextSlot]
    signs: Key | None = None


Part = Piece | End | Whole
Splitter = Callable[[bytes, Object], Iterator[Part]]

_ENVELOPE = ("id", "object", "created", "model", "service_tier", "system_fingerprint", "usage")
_CALL_TEXTS = (("function", "arguments"), ("custom", "input"))


def splitter_for(endpoint: Endpoint) -> Splitter:
    if endpoint is MESSAGES:
        return _split_messages
    return _split_responses if endpoint is RESPONSES else _Chunks().split


def _whole(name: bytes, members: Object) -> Whole:
    return Whole((name, members), slots_of(members))


def _split_messages(name: bytes, members: Object) -> Iterator[Part]:
    index = members.get("index")

    def piece(kind: str, field: str, text: str) -> Piece:
        def carrier(text: str) -> Event:
            delta = {"type": "content_block_delta", "index": index}
            return b"content_block_delta", delta | {"delta": {"type": kind, field: text}}

        return Piece((index, field), text, carrier)

    if name == b"content_block_start":
        block = members["content_block"]
        opening = [piece(f"{f}_delta", f, block[f]) for f in ("text", "thinking") if block.get(f)]
        block |= {each.key[1]: "" for each in opening}
        yield _whole(name, members)
        yield from opening
    elif name == b"content_block_delta":
        delta = members["delta"]
        texts = {field: text for field, text in delta.items() if type(text) is str}
        kind = texts.pop("type")
        if kind == "signature_delta":
            yield End((index,))
            yield Whole((name, members), [], (index, "thinking"))
        elif texts:
            yield from (piece(kind, field, text) for field, text in texts.items())
        else:
            yield _whole(name, members)
    else:
        if name in (b"content_block_stop", b"message_delta", b"message_stop"):
            yield End(() if index is None else (index,))
        yield _whole(name, members)


def _split_responses(name: bytes, members: Object) -> Iterator[Part]:
    if name.startswith(b"response.audio."):
        return
    names = ("output_index", "content_index", "summary_index", "command_index")
    place = tuple((each, members[each]) for each in names if each in members)
    if name.endswith(b".delta") and type(text := members.get("delta")) is str:
        rest = {key: members[key] for key in ("type", "item_id", *names) if key in members}
        rest |= {"logprobs": []} if "logprobs" in members else {}
        yield Piece((*place, name), text, lambda text: (name, rest | {"delta": text}))
        return
    if name.endswith((b".done", b".completed", b".incomplete")):
        yield End(place)
    yield _whole(name, members)


class _Chunks:
    """Chat and completions never say that a text is complete before its choice is.

    Clients take the reasoning, the content and each call as done once the next has begun, so each
    ends there. One that goes on all the same then stays open until its choice finishes.
    """

    def __init__(self) -> None:
        self._open: dict[object, dict[Key, int]] = {}  # each choice's texts, with their ranks
        self._ended: set[Key] = set()
        self._arguments: dict[Key, list[str]] = {}

    def split(self, name: bytes, members: Object) -> Iterator[Part]:
        envelope = {field: members[field] for field in _ENVELOPE if field in members}
        if not members["choices"]:
            yield Whole((name, envelope | {"choices": []}), [])
        for choice in members["choices"]:
            yield from self._choice(envelope, choice)

    def _choice(self, envelope: Object, choice: Object) -> Iterator[Part]:
        index = choice.get("index", 0)

        def chunk(**fields: Any) -> Event:
            made = {"index": index, "logprobs": None, "finish_reason": None, **fields}
            return b"", envelope | {"choices": [made]}

        if "delta" in choice:
            yield from self._delta(index, choice["delta"] or {}, lambda delta: chunk(delta=delta))
        elif choice.get("text"):
            yield Piece((index, "text"), choice["text"], lambda text: chunk(text=text))
        if choice.get("finish_reason"):
            yield End((index,))
            empty: Object = {"delta": {}} if "delta" in choice else {"text": ""}
            reasons = {f: choice[f] for f in ("finish_reason", "stop_reason") if f in choice}
            yield Whole(chunk(**empty, **reasons), [])

    def _delta(
        self, index: object, delta: Object, chunk: Callable[[Object], Event]
    ) -> Iterator[Part]:
        if delta.get("content") and type(delta["content"]) is not str:
            raise TypeError("it would be dropped in silence")
        if delta.get("role"):
            yield Whole(chunk({"role": delta["role"], "content": ""}), [])
        texts = [f for f, text in delta.items() if text and type(text) is str and f != "role"]
        for field in sorted(texts, key=lambda field: not field.startswith("reasoning")):
            yield from self._begin((index, field), 0 if field.startswith("reasoning") else 1)
            yield Piece((index, field), delta[field], _setter(chunk, field))
        if is_carried("reasoning_details", details := delta.get("reasoning_details")):
            yield from self._begin((index, "reasoning_details"), 1)  # after all that they sign
            yield _whole(*chunk({"reasoning_details": details}))
        if annotations := delta.get("annotations"):
            yield _whole(*chunk({"annotations": annotations}))
        if call := delta.get("function_call"):
            yield from self._call(
                (index, 0), {"function": call}, lambda c: chunk({"function_call": c["function"]})
            )
        for call in delta.get("tool_calls") or ():
            key = index, call.get("index") or 0
            yield from self._call(key, call, lambda call: chunk({"tool_calls": [call]}))

    def _call(
        self, key: tuple[object, int], call: Object, chunk: Callable[[Object], Event]
    ) -> Iterator[Part]:
        yield from self._begin(key, 2 + key[1])
        kind, field = _CALL_TEXTS["custom" in call and bool(call["custom"])]
        inner = call.get(kind) or {}
        text = inner.get(field)
        if text is not None and type(text) is not str:
            text = msgspec.json.encode(text).decode()
        if call.get("id") or any(value for name, value in inner.items() if name != field):
            yield _whole(*chunk(call | {kind: inner | {field: ""}}))
        if text:
            self._arguments.setdefault(key, []).append(text)
            yield Piece(key, text, lambda text: chunk({"index": key[1], kind: {field: text}}))

    def _begin(self, key: Key, rank: int) -> Iterator[End]:
        texts = self._open.setdefault(key[0], {})
        if key in texts or key in self._ended:
            return
        for other, other_rank in list(texts.items()):
            # Parallel calls may take turns, so one is only over once its arguments are whole.
            if other_rank < min(rank, 2) or (other_rank < rank and self._is_whole(other)):
                del texts[other]
                self._ended.add(other)
                yield End(other)
        texts[key] = rank

    def _is_whole(self, key: Key) -> bool:
        try:
            return type(msgspec.json.decode("".join(self._arguments.get(key, ())))) is dict
        except (ValueError, RecursionError):
            return False


def _setter(chunk: Callable[[Object], Event], field: str) -> Callable[[str], Event]:
    return lambda text: chunk({field: text})
