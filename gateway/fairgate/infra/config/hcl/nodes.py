"""The evaluated form of a file. Every `at` is an offset into its text."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

Data: TypeAlias = "bool | Fraction | str | list[Value] | dict[str, Value] | None"


@dataclass(frozen=True)
class Value:
    at: int
    data: Data


@dataclass(frozen=True)
class Attribute:
    at: int
    name: str
    # None if the expression had an error, which is already reported.
    value: Value | None


@dataclass(frozen=True)
class Label:
    at: int
    # None if the string had an error, which is already reported.
    text: str | None


@dataclass(frozen=True)
class Section:
    """A block as it is written; `schema.Block` is what it is decoded into."""

    at: int
    name: str
    labels: list[Label]
    body: list[Attribute | Section]


class Malformed(Exception):
    """A syntax error after which the rest of the file has no reliable meaning."""

    def __init__(self, at: int, message: str) -> None:
        super().__init__(message)
        self.at = at
        self.message = message


def describe(data: Data) -> str:
    """The type of a value. The value itself could be a misplaced secret."""
    match data:
        case None:
            return "null"
        case bool():
            return "a boolean"
        case Fraction():
            return "a number"
        case str():
            return "a string"
        case list():
            return "a list"
    return "an object"
