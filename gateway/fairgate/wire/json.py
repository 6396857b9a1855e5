"""JSON from outside, decoded within bounds."""

import gc
from codecs import utf_8_decode
from itertools import chain, repeat
from typing import Any

import msgspec

from fairgate.wire.errors import ApiError

MAX_DEPTH = 128
# A decoded `[]` takes 20 times its bytes, so the size limit alone would not bound memory.
MAX_CONTAINERS = 1_000_000

Object = dict[str, Any]

_CONTAINERS = frozenset((list, dict))
_SLICE = 32 * 1024

encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def decode_request(body: bytes) -> Object:
    """Decodes a client's body whole.

    What goes upstream is encoded from this one reading, so duplicate keys and escaped spellings
    cannot mean something else to the engine, at any depth.
    """
    if len(body) > 2 * MAX_CONTAINERS and body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        raise _malformed(f"it has more than {MAX_CONTAINERS} opening brackets")
    try:
        value = _decode(body.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise _too_deep() from None
    except UnicodeDecodeError:
        raise _malformed("it is not UTF-8") from None
    except msgspec.DecodeError as error:
        raise _malformed(str(error) if body else "it is empty") from None
    if not isinstance(value, dict):
        raise _malformed("it must be an object")
    if is_deeper(value, MAX_DEPTH):
        raise _too_deep()
    return value


def decode_members(data: bytes) -> Object:
    """An upstream's object, its members left as raw bytes. Raises ValueError if it is none."""
    if not data.isascii():
        check_utf_8(data)  # raw members are otherwise passed on unchecked
    try:
        return _decode_members(data)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def check_utf_8(data: bytes) -> None:
    # In slices: one emoji would have the whole widened to four bytes a character.
    view = memoryview(data)
    while view:
        view = view[utf_8_decode(view[:_SLICE], "strict", len(view) <= _SLICE)[1] :]


def is_plain_text(messages: list[Any], keys: frozenset[str]) -> bool:
    """Whether all are objects with no parts and none of `keys`. That spares a walk."""
    try:
        kinds = map(type, map(dict.get, messages, repeat("content")))
        return _CONTAINERS.isdisjoint(kinds) and keys.isdisjoint(chain.from_iterable(messages))
    except TypeError:  # one is no object
        return False


def is_deeper(value: object, limit: int) -> bool:
    """Only for decoded JSON: the instance of a class would lead on to the whole heap."""
    # The collector lists what containers hold at C speed: 30 times faster than a Python walk.
    level = [value]
    for _ in range(limit + 1):
        level = gc.get_referents(*level)
        if not level:
            return False
    return True


def _too_deep() -> ApiError:
    return _malformed(f"it is nested more than {MAX_DEPTH} levels deep")


def _malformed(reason: str) -> ApiError:
    return ApiError(400, "invalid_json", f"The request body is not acceptable JSON: {reason}.")
