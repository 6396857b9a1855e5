"""The result of a verification, and the exceptions that end one."""

from collections.abc import Callable
from datetime import datetime
from typing import Literal

from msgspec import Struct

# The last entry checked, and the last there is if that is known.
Progress = Callable[[int, int | None], None]

Reason = Literal[
    "entry_altered",
    "entry_inserted",
    "entries_reordered",
    "entries_missing",
    "history_rewritten",
    "checkpoint_missing",
    "bad_signature",
    "unknown_key",
    "retired_key",
    "log_cut_short",
    "log_emptied",
    "anchor_mismatch",
    "object_overwritten",
    "delete_marker",
    "segment_missing",
    "malformed",
]


class Problem(Struct):
    """`seq` is the first entry that cannot be relied on."""

    reason: Reason
    seq: int
    message: str


class Report(Struct):
    """The counts go as far as the check got. `unsigned` entries follow the last checkpoint."""

    ok: bool = False
    first: int = 0
    last: int = 0
    entries: int = 0
    checkpoints: int = 0
    unsigned: int = 0
    signed: bool = False
    signed_at: datetime | None = None
    anchored: bool = False
    anchor_seq: int = 0
    problems: list[Problem] = []
    notes: list[str] = []


class Tampered(Exception):
    """The log is proven wrong."""

    def __init__(self, reason: Reason, seq: int, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(reason, seq, message)


class Unchecked(Exception):
    """The log could not be checked, so it is proven neither right nor wrong."""


def span(first: int, last: int) -> str:
    return f"entry {first}" if first == last else f"entries {first} to {last}"
