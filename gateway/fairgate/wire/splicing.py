"""The one event that makes up nearly all of a chat stream: a piece of text, as vLLM writes it.

What matches is one HTTP chunk with one whole event of valid JSON in UTF-8, with no member twice
and nothing in it but text and running totals. Cutting its bytes therefore gives exactly what
decoding, patching and encoding it would give. Anything else takes that longer way.
"""

import re
from collections.abc import Callable

from fairgate.wire.sse import EventSplitter

Write = Callable[[bytes], object]

_NUMBER = rb"(?:0|[1-9][0-9]{0,17}+)"
_PLAIN = rb"[ !#-\[\]-~]"
_MULTIBYTE = (
    rb"[\xc2-\xdf][\x80-\xbf]"
    rb"|(?:\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f])[\x80-\xbf]"
    rb"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2}"
)
_NAME = rb'"%b*+"' % _PLAIN
_TEXT = rb'"%b*+(?:(?:\\["\\/bfnrt]|%b)%b*+)*+"' % (_PLAIN, _MULTIBYTE, _PLAIN)

# Its groups are all that follows the size, and within that, what is before and after the model.
_OPENING = re.compile(
    rb'[0-9a-f]++(\r\n(data: \{"id":%(name)b,"object":"chat\.completion\.chunk","created":%(n)b'
    rb',"model":)%(name)b(,"choices":\[\{"index":0,"delta":\{"(?:content|reasoning|reasoning_content)":))'
    % {b"name": _NAME, b"n": _NUMBER}
)
# Its group is what the client gets: all but the usage.
_match_rest = re.compile(
    rb'(%(text)b\}(?:,"(?:logprobs|finish_reason|token_ids|stop_reason|routed_experts)":null)*+\}\])'
    rb',"usage":\{"prompt_tokens":%(n)b,"total_tokens":%(n)b,"completion_tokens":%(n)b'
    rb'(?:,"completion_tokens_details":null|)\}\}\n\n\r\n' % {b"text": _TEXT, b"n": _NUMBER}
).fullmatch


class Splicer:
    """Relays a chat stream's text events by cutting their bytes."""

    def __init__(self, model: bytes, write: Write, max_bytes: int) -> None:
        """`model` is the name that the client used, as JSON."""
        self.count = 0
        self.latest = b""
        self._model = model
        self._write = write
        self._max_bytes = max_bytes
        # Up to its text, an event mostly repeats the one before, and need not be matched again.
        self._opening, self._patched = b"\r\n", b""

    def splice(self, chunk: bytes) -> bool:
        """Writes the client's event. Returns False, and writes nothing, for any other chunk."""
        stated, _, rest = chunk.partition(self._opening)
        size = len(chunk) - len(stated) - 4
        if not self._patched or stated != b"%x" % size or (parts := _match_rest(rest)) is None:
            return self._learn(chunk) and self.splice(chunk)
        if size > self._max_bytes:
            return False
        self.count += 1
        self.latest = chunk
        self._write(self._patched + parts[1] + b"}\n\n")
        return True

    def _learn(self, chunk: bytes) -> bool:
        """Remembers the chunk's opening. Returns whether it is a valid one, and new."""
        if (parts := _OPENING.match(chunk)) is None or parts[1] == self._opening:
            return False
        self._opening, self._patched = parts[1], parts[2] + self._model + parts[3]
        return True


# Its groups are what precedes the text, the text, and whether the choice goes on.
_match_text = re.compile(
    rb'(\{"id":"[^"]*+","object":"[^"]*+","created":[0-9]++,"model":"[^"]*+","choices":\[\{'
    rb'"index":[0-9]++,(?:"delta":\{"(?:content|reasoning)"|"text"):")([^"\\]*+(?:\\.[^"\\]*+)*+)'
    rb'"\}?,"logprobs":null,"finish_reason":(null)?'
).match


class JoiningSplitter(EventSplitter):
    """Splits a stream that is being assembled, and joins each run of text events into one.

    The last of a run has its running totals, so it takes the others' text and they are not decoded.
    """

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        runs: list[tuple[bytes, list[bytes]]] = []  # each event's name, and its data in pieces
        opening = None
        for name, data in super().feed(chunk):
            if (parts := _match_text(data)) is None:
                runs.append((name, [data]))
            elif parts[1] == opening:
                runs[-1][1][-1:] = parts[2], data[parts.end(2) :]
            else:
                runs.append((name, [parts[1], parts[2], data[parts.end(2) :]]))
            opening = parts[1] if parts and parts[3] else None
        return [(name, b"".join(pieces)) for name, pieces in runs]
