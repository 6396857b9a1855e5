"""A custom tool takes raw text, which a function can only give as `{"input": "…"}`."""

import re

import msgspec

from fairgate.wire.json import Object

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENING = 64
# As much of a JSON string as ends on a whole character: a surrogate pair is one.
_WHOLE = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*+', re.ASCII
)
_MAX_ESCAPE = 12


class FreeText:
    """Unwraps the text while its arguments arrive."""

    def __init__(self) -> None:
        self._arguments: list[str] = []
        self._pending = ""
        self._inside = False
        self._over = False

    def feed(self, text: str) -> str:
        self._arguments.append(text)
        if self._over:
            return ""
        self._pending += text
        if not self._inside:
            if (opening := _OPENING.match(self._pending)) is None:
                self._over = len(self._pending) > _MAX_OPENING
                return ""
            self._inside, self._pending = True, self._pending[opening.end() :]
        whole = _WHOLE.match(self._pending)
        assert whole is not None
        self._pending = self._pending[whole.end() :]
        self._over = self._pending.startswith('"') or len(self._pending) > _MAX_ESCAPE
        # Models do leave line ends unescaped.
        escaped = whole[0].replace("\n", "\\n").replace("\t", "\\t").replace("\r", "\\r")
        return msgspec.json.decode(f'"{escaped}"', type=str)

    def rest(self) -> str:
        """All of the input, if the model did not wrap it as it was asked to."""
        if self._inside:
            return ""
        arguments = "".join(self._arguments)
        if (members := as_object(arguments)) is None:
            return arguments
        texts = [value for value in members.values() if isinstance(value, str)]
        text = members.get("input", texts[0] if len(texts) == 1 else None)
        return text if isinstance(text, str) else arguments if members else ""


def as_object(arguments: str) -> Object | None:
    try:
        return msgspec.json.decode(arguments, type=Object)
    except (ValueError, RecursionError):
        return None
