"""Bodies and query strings as structs, or a 400 that names the field."""

import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct, structs
from sanic import Request

from fairgate.web.incoming import read_body
from fairgate.wire.errors import ApiError, invalid, quoted
from fairgate.wire.json import decode_request

MAX_BODY_BYTES = 64 * 1024

S = TypeVar("S", bound=Struct)

_LOCATED = re.compile(r"(.*) - at `\$\.(\w+)[^`]*`", re.DOTALL)


async def body_of(request: Request, shape: type[S]) -> S:
    """No body is the same as an empty object."""
    raw = (await read_body(request, MAX_BODY_BYTES)).removeprefix(b"\xef\xbb\xbf") or b"{}"
    _check_names("field", list(decode_request(raw)), shape)
    try:
        # From the bytes again, so that an amount keeps every digit.
        return msgspec.json.decode(raw, type=shape)
    except msgspec.ValidationError as error:
        raise _named(error) from None


def query_of(request: Request, shape: type[S]) -> S:
    """An empty value counts as absent. An unknown name is refused: a typo would filter nothing."""
    try:
        given = request.get_args(keep_blank_values=True)
    except ValueError:
        raise ApiError(400, "invalid_request", "The query string is malformed.") from None
    for name, values in given.items():
        if len(values) > 1:
            raise invalid(name[:80], f"The parameter {quoted(name)} is given more than once.")
    known = {field.encode_name for field in structs.fields(shape)}
    wanted = {name: value for name, (value,) in given.items() if value or name not in known}
    return from_texts("parameter", wanted, shape)


def from_texts(noun: str, given: Mapping[str, object], shape: type[S]) -> S:
    """For a query string or a form, where a number is a text too."""
    _check_names(noun, list(given), shape)
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        raise _named(error) from None


def _check_names(noun: str, given: list[str], shape: type[Struct]) -> None:
    known = {field.encode_name: field.required for field in structs.fields(shape)}
    for name in given:
        if name not in known:
            choices = ", ".join(known) or "none"
            raise invalid(name[:80], f"Unknown {noun} {quoted(name)}. Known: {choices}.")
    for name, required in known.items():
        if required and name not in given:
            raise invalid(name, f"The {noun} '{name}' is required.")


def _named(error: msgspec.ValidationError) -> ApiError:
    if match := _LOCATED.fullmatch(str(error)):
        return invalid(match[2], f"'{match[2]}' is wrong: {match[1][:200]}.")
    return ApiError(400, "invalid_request", f"{str(error)[:300]}.")
