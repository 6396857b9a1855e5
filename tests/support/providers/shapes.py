"""Checks JSON against the vendors' request types. Pydantic would skip unknown keys and lists."""

import collections.abc
import functools
import types
import typing

import typing_extensions


class Refusal(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


def require(condition, message, status=400):
    if not condition:
        raise Refusal(message, status)


@functools.cache
def _members(kind):
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    required = {name for name, hint in hints.items() if "Required[" in repr(hint)[:30]}
    return typing_extensions.get_type_hints(kind), required


def check(value, kind, path="body"):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        reasons = []
        for option in arguments:
            try:
                return check(value, option, path)
            except Refusal as refusal:
                reasons.append(str(refusal))
        raise Refusal(max(reasons, key=lambda reason: reason.index(":")))
    if origin is typing.Literal:
        require(value in arguments, f"{path}: unexpected value")
    elif typing_extensions.is_typeddict(kind):
        require(isinstance(value, dict), f"{path}: not an object")
        members, required = _members(kind)
        require(required <= set(value), f"{path}: a required field is missing")
        for name, member in value.items():
            require(name in members, f"{path}.{name}: Extra inputs are not permitted")
            check(member, members[name], f"{path}.{name}")
    elif origin in (dict, collections.abc.Mapping):
        require(isinstance(value, dict), f"{path}: not an object")
    elif origin is not None:
        require(isinstance(value, list), f"{path}: not a list")
        for n, item in enumerate(value):
            check(item, arguments[0], f"{path}.{n}")
    elif kind not in (object, typing.Any):
        require(type(value) is kind or (kind, type(value)) == (float, int), f"{path}: wrong type")
