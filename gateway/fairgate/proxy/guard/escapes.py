"""Decodes a text's JSON escapes at every layer, and maps offsets back to the original.

Nothing is parsed, so it works on a document that is cut short or stands inside prose, and what is
not masked keeps its bytes.
"""

import json
import re
from bisect import bisect_right
from functools import cached_property

from fairgate.proxy.guard.plans import uncheckable

MAX_LAYERS = 16
MAX_BACKSLASHES = 1_000_000

_ESCAPE = re.compile(
    r'\\(?:["\\/bfnrt]|u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|u[0-9a-fA-F]{4})'
)
_SHORT = {f"\\{name}": meant for name, meant in zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True)}
# At any layer, an unfinished escape is spelled with these.
_ESCAPE_CHARS = "\\u0123456789abcdefABCDEF"


class Unescaped:
    """`text` is the source with `layers` layers of escapes decoded, or with all of them."""

    def __init__(self, source: str, layers: int | None = None) -> None:
        self.text = source
        self._sources: list[str] = []
        if len(source) > MAX_BACKSLASHES and source.count("\\") > MAX_BACKSLASHES:
            raise uncheckable(f"a text has more than {MAX_BACKSLASHES} backslashes")
        while "\\" in self.text and len(self._sources) != layers:
            decoded = _ESCAPE.sub(_decode, self.text)
            if len(decoded) == len(self.text):
                break
            if len(self._sources) == MAX_LAYERS:
                raise uncheckable(f"a text is escaped more than {MAX_LAYERS} times")
            self._sources.append(self.text)
            self.text = decoded
        self._length = len(source)

    def source_offset(self, offset: int) -> int:
        """Where an offset of `text` lies in the source."""
        if offset == len(self.text):
            return self._length
        for ends, shifts in self._maps:
            offset += shifts[bisect_right(ends, offset)]
        return offset

    @cached_property
    def _maps(self) -> list[tuple[list[int], list[int]]]:
        maps = []
        for source in reversed(self._sources):
            ends, shifts = [], [0]
            for escape in _ESCAPE.finditer(source):
                shifts.append(shifts[-1] + len(escape[0]) - 1)
                ends.append(escape.end() - shifts[-1])
            maps.append((ends, shifts))
        return maps


def complete_length(text: str) -> int:
    """The length of a growing text without any unfinished escape at its end."""
    start = text.find("\\", len(text.rstrip(_ESCAPE_CHARS)))
    return len(text) if start < 0 else start


def escaped(text: str, *, ascii_only: bool = False) -> str:
    return json.dumps(text, ensure_ascii=ascii_only)[1:-1]


def _decode(escape: re.Match[str]) -> str:
    if (meant := _SHORT.get(escape[0])) is None:
        meant = json.loads(f'"{escape[0]}"')
    return "\ufffd" if "\ud800" <= meant <= "\udfff" else meant
