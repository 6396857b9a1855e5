"""Describes the fields of a request struct, for whatever is derived from them.

Command options, form fields, table columns and the manual all read an `Input`, so none of them
has to know a field by name.
"""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import NODEFAULT, Meta, Struct, structs

from fairgate.wire.admin.permissions import Permission

MAX_PAGE = 1000

Kind = Literal["text", "choice", "integer", "amount", "switch", "time", "list"]

_KINDS: dict[object, Kind] = {
    str: "text",
    Literal: "choice",
    int: "integer",
    Decimal: "amount",
    bool: "switch",
    datetime: "time",
    tuple: "list",
}


@dataclass(frozen=True)
class Input:
    """One thing that a caller gives: a part of the path, a query parameter or a body's field."""

    name: str  # as the API spells it
    attribute: str  # as the struct does
    kind: Kind = "text"
    required: bool = False
    default: object = None
    choices: tuple[str, ...] = ()
    title: str = ""  # its label on a form
    description: str = ""  # its help, its hint on a form and its meaning in the manual
    # The rest is given to `about` by keyword.
    flag: str = ""  # the option, if that is not the name with dashes
    metavar: str = ""
    needs: Permission | None = None  # beyond the operation's own. The handler checks it
    personal: bool = False  # it can name a person, so the audit log keeps only a user's id
    paging: bool = False  # a command or a page fills it in by itself
    past: bool = False  # for a time: on the command line, a duration counts backwards
    see: str = ""  # where the manual explains it


def about(title: str, description: str = "", **more: Any) -> Meta:
    """Annotates a field with its label, its description and other attributes of its `Input`."""
    extra = {"title": title, "description": description} | more
    return Meta(title=title, description=description or None, extra=extra)


PAGING = Meta(extra={"paging": True})


class Page(Struct, frozen=True, kw_only=True):
    """Chooses a page of a listing. A page's `next` is the following page's `after`."""

    after: Annotated[Annotated[str, Meta(max_length=1024)] | None, PAGING] = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE), PAGING] = MAX_PAGE


@cache
def inputs_of(shape: type[Struct]) -> tuple[Input, ...]:
    """Describes a struct's fields, in their order."""
    return tuple(map(_input, structs.fields(shape)))


def _input(field: structs.FieldInfo) -> Input:
    # Not through `msgspec.inspect`, which sorts a field's choices.
    inner = field.type
    given: dict[str, Any] = {"title": field.encode_name.replace("_", " ").capitalize()}
    while (origin := get_origin(inner)) in (Annotated, Union, UnionType):
        inner, *rest = (each for each in get_args(inner) if each is not NoneType)
        for meta in rest:
            given |= meta.extra or {}
    return Input(
        field.encode_name,
        field.name,
        _KINDS[origin or inner],
        field.required,
        None if field.default is NODEFAULT else field.default,
        get_args(inner) if origin is Literal else (),
        **given,
    )
