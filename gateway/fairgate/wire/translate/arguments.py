"""Reads a tool call's arguments as models and servers really write them."""

import json
import re
from collections.abc import Sequence

import msgspec

from fairgate.wire.json import Object

# Where an API needs an object and the model wrote none, its text goes under this name.
INVALID_JSON = "INVALID_JSON"

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENING = 64
_HEX = "[0-9a-fA-F]"
# Of one whole character: a surrogate pair is one.
_ESCAPE = re.compile(
    r'\\["\\/bfnrt]'
    rf"|\\u(?![dD][89a-fA-F]){_HEX}{{4}}"
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
)
# As much of a string as can be read already. A `\u` is known to be bad once no pair can follow.
_WHOLE = re.compile(rf'(?:[^"\\]+|{_ESCAPE.pattern}|\\[^u]|\\u(?=.{{10}}|.*"))*+', re.DOTALL)


def as_object(arguments: str) -> Object | None:
    try:
        return msgspec.json.decode(arguments, type=Object)
    except (ValueError, RecursionError):
        return None


def is_next_call(
    call_id: str | None, name: str | None, last_id: str | None, last_arguments: Sequence[str]
) -> bool:
    """Whether a delta begins a call, although it has the index of the last one.

    Some servers give all calls one index or none, some give no ids, and some repeat the name.
    """
    if last_id:
        return bool(name and call_id) and call_id != last_id
    may_be_whole = bool(name and last_arguments) and last_arguments[-1].rstrip().endswith("}")
    return may_be_whole and as_object("".join(last_arguments)) is not None


class FreeText:
    """Unwraps a custom tool's raw text, as it arrives, from a function's `{"input": "…"}`.

    Whatever the model has failed to escape stays as it is.
    """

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
        self._over = self._pending.startswith('"')
        return _ESCAPE.sub(lambda found: json.loads(f'"{found[0]}"'), whole[0])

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
