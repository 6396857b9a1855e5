"""Converts between plain events and the partly raw form in which `wire.readers` gives them."""

import msgspec

from fairgate.wire.json import Object, decode_members, encode
from fairgate.wire.readers import Event

# An upstream's events are checked only as far as relaying them needs. Reading more can raise these.
MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

_decode = msgspec.json.Decoder(Object).decode


def as_members(plain: Object) -> Object:
    """Encodes each member, except the model's name, which is replaced later."""
    members = decode_members(encode(plain))
    if "model" in plain:
        members["model"] = plain["model"]
    return members


def as_event(plain: Object) -> Event:
    members = as_members(plain)
    name = plain.get("type", "")
    if wrapped := "message" if name == "message_start" else "response" in plain and "response":
        members[wrapped] = as_members(plain[wrapped])
    return name.encode(), members


def as_plain(members: Object) -> Object:
    """Returns a fully decoded copy, whichever of the members are raw."""
    return _decode(encode(members))
