"""Reading an upstream's stream: one reader per attempt meters events and patches them.

An event's members stay raw bytes. Only the model name and the usage are touched.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from fairgate.wire import faults
from fairgate.wire.call import Call
from fairgate.wire.json import Object, decode_members, encode
from fairgate.wire.splicing import Splicer, Write
from fairgate.wire.tally import tokens_in_delta
from fairgate.wire.usage import (
    MessagesUsage,
    Usage,
    at_tier,
    chat_counts,
    chat_usage,
    responses_usage,
)

Event = tuple[bytes, Object]
Splice = Callable[[bytes], bool]

_NULL = Raw(b"null")
_EMPTY_LIST = Raw(b"[]")


class Reader(ABC):
    """Meters one upstream stream, and patches its events for the client."""

    def __init__(self, call: Call) -> None:
        self.started = False  # content has come; what precedes it can still be thrown away
        self.heard = False  # the upstream has read the prompt
        self.finished = False
        self._call = call
        self._tokens = 0  # by estimate, in the text that came without a count
        self._final: Usage | None = None
        self._tier: Raw | None = None  # the latest `service_tier`

    @abstractmethod
    def read(self, name: bytes, data: bytes) -> Event | None:
        """Returns the client's event. Raises `Fault` for an error, and `ValueError` for junk."""

    def usage(self) -> Usage:
        return at_tier(self._final or self._so_far(), self._tier)

    def shortcut(self, write: Write, max_bytes: int) -> Splice | None:
        """Returns a function that relays an HTTP chunk to `write`, or says that it needs `read`."""
        return None

    def _so_far(self) -> Usage:
        return Usage(self._call.prompt_estimate, self._tokens, estimated=True)

    def _count(self, delta: object) -> None:
        self._tokens += tokens_in_delta(delta) or 1

    def _renamed(self, members: Object, name: str) -> Object:
        """Opens the object that a lifecycle event wraps, and gives it the client's model name."""
        inner = members[name] = decode_members(bytes(members.get(name, _NULL)))
        inner["model"] = self._call.model
        return inner


class _Choice(Struct, gc=False):
    index: int = 0
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None

    def has_content(self) -> bool:
        in_delta = any(value for name, value in (self.delta or {}).items() if name != "role")
        return bool(in_delta or self.text or self.finish_reason)


_decode = msgspec.json.Decoder().decode
_decode_choices = msgspec.json.Decoder(list[_Choice]).decode


class CompletionsReader(Reader):
    """Reads a completions stream.

    vLLM is asked for running totals on every chunk, so an aborted stream has its counts.
    """

    # A prompt of a list that has not started has no totals yet.
    running_totals_are_exact = False

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._running: dict[int, Raw] = {}
        self._last_choices = self._earlier_choices = _EMPTY_LIST
        self._counted: Object | None = None  # the last chunk, if it had usage

    def read(self, name: bytes, data: bytes) -> Event | None:
        if data.startswith(b"[DONE]"):
            return self._finish()
        members = decode_members(data)
        if members.get("error", _NULL) != _NULL:
            raise faults.reported(data)
        choices = members.get("choices")
        if choices is None:
            raise ValueError("a chunk has no choices")
        call = self._call
        members["model"] = call.model
        usage = members.get("usage", _NULL)
        self._tier = members.get("service_tier", self._tier)
        if len(choices) < 8 and not _decode_choices(choices):
            self._final = chat_usage(usage) or self._final
            return (b"", members) if call.wants_usage else None
        if not self.started:
            self.started = any(choice.has_content() for choice in _decode_choices(choices))
        self.heard = True
        self._earlier_choices, self._last_choices = self._last_choices, choices
        self._counted = None
        if usage != _NULL:
            self._counted = members
            # Kept raw: only an aborted stream ever decodes it.
            index = _decode_choices(choices)[0].index if call.sequences > 1 else 0
            self._running[index % call.sequences] = usage
            if not call.wants_running_usage:
                del members["usage"]
        elif self.started:
            self._count([choice.delta or choice.text for choice in _decode_choices(choices)])
        return b"", members

    def _finish(self) -> Event | None:
        """Gives a usage chunk, if the client wants one and the upstream has sent none."""
        choices = _decode_choices(self._last_choices)
        if self._call.sequences == 1:
            # Some servers put the usage on one more chunk after the finishing one.
            choices += _decode_choices(self._earlier_choices)
        reasons = {choice.finish_reason for choice in choices}
        # vLLM closes a stream with [DONE] even when it is shutting down under it.
        if reasons & {"abort", "error"} or not (self._final or reasons - {None}):
            raise faults.broken("it ended the stream before the answer was complete")
        self.started = self.finished = True
        if self._final or self._counted is None or (total := self._total()) is None:
            return None
        self._final = total
        if not self._call.wants_usage:
            return None
        usage = self._running[0] if self._call.sequences == 1 else Raw(encode(chat_counts(total)))
        return b"", self._counted | {"choices": _EMPTY_LIST, "usage": usage}

    def _total(self) -> Usage | None:
        prompts, completion = {}, 0
        for index, raw in self._running.items():
            if totals := chat_usage(raw):
                prompts[index // self._call.choices] = totals
                completion += totals.completion
        if not prompts:
            return None
        if len(self._running) == 1:
            return totals  # with its details
        parts = zip(*((p.prompt, p.cached, p.cache_write) for p in prompts.values()), strict=True)
        prompt, cached, written = map(sum, parts)
        return Usage(prompt, completion, cached, written)

    def _so_far(self) -> Usage:
        if (total := self._total()) is None:
            return super()._so_far()
        return msgspec.structs.replace(total, estimated=not self.running_totals_are_exact)


class ChatReader(CompletionsReader):
    """Reads a chat stream, whose plain text events a `Splicer` can relay."""

    running_totals_are_exact = True

    _splicer: Splicer | None = None

    def shortcut(self, write: Write, max_bytes: int) -> Splice | None:
        if not self.started or self._call.wants_running_usage:
            return None
        self._splicer = self._splicer or Splicer(encode(self._call.model), write, max_bytes)
        return self._splicer.splice

    def read(self, name: bytes, data: bytes) -> Event | None:
        self._catch_up()
        return super().read(name, data)

    def usage(self) -> Usage:
        self._catch_up()
        return super().usage()

    def _catch_up(self) -> None:
        """Meters the events that were spliced, by reading the last one for its totals."""
        if (splicer := self._splicer) is not None and splicer.count:
            count, splicer.count = splicer.count, 0
            super().read(b"", splicer.latest.partition(b"data: ")[2])
            if count > 1:
                self._earlier_choices = self._last_choices


def _event_type(name: bytes, members: Object) -> bytes:
    # Clients dispatch on the event line, so it is restored where a server leaves it out.
    name = name or bytes(members.get("type", _NULL))[1:-1]
    if not name or "type" not in members:
        raise ValueError("an event has no type")
    return name


class MessagesReader(Reader):
    """Reads a stream of Anthropic's Messages API."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._counts = MessagesUsage()

    def read(self, name: bytes, data: bytes) -> Event | None:
        members = decode_members(data)
        name = _event_type(name, members)
        if name == b"content_block_delta":
            self._count(_decode(members.get("delta", _NULL)))
            self.started = self.heard = True
        elif name == b"message_start":
            self.heard = True
            self._counts.restate(self._renamed(members, "message").get("usage"))
        elif name == b"message_delta":
            if self._counts.restate(members.get("usage")):
                self._final = self._counts.total()
            self.started = True
        elif name == b"message_stop":
            if not self.started:
                raise faults.broken("it ended the stream before the answer was complete")
            self.finished = True
        elif name == b"error":
            raise faults.reported(data)
        elif name == b"ping" and not self.started:
            return None
        return name, members

    def _so_far(self) -> Usage:
        if (known := self._counts.total()) is None:
            return super()._so_far()
        completion = max(known.completion, self._tokens)
        return msgspec.structs.replace(known, completion=completion, estimated=True)


class ResponsesReader(Reader):
    """Reads a stream of OpenAI's Responses API."""

    def read(self, name: bytes, data: bytes) -> Event | None:
        members = decode_members(data)
        name = _event_type(name, members)
        # vLLM announces a response while the request still waits in its queue.
        self.heard |= name not in (b"response.created", b"response.in_progress")
        if name.endswith(b".delta"):
            is_binary = name.endswith(b"audio.delta")
            self._count(None if is_binary else _decode(members.get("delta", _NULL)))
            self.started = True
        elif name == b"error":
            raise faults.reported(data)
        elif "response" in members:
            response = self._renamed(members, "response")
            self._tier = response.get("service_tier", self._tier)
            if name in (b"response.completed", b"response.incomplete", b"response.failed"):
                self._final = responses_usage(response.get("usage"))
                if name == b"response.failed":
                    raise faults.reported(bytes(response.get("error", _NULL)))
                self.started = self.finished = True
        return name, members
