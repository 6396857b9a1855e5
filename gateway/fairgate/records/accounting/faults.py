"""The reasons why usage cannot be recorded, as metrics, alerts and health pages name them."""

import errno
from typing import Literal

Cause = Literal[
    "disk_full", "disk_read_only", "disk_hung", "disk_error", "journal_full", "queue_full"
]

DESCRIPTIONS: dict[Cause, str] = {
    "disk_full": "the disk of state_dir is full",
    "disk_read_only": "the disk of state_dir is read-only",
    "disk_hung": "the disk of state_dir does not answer",
    "disk_error": "the journal cannot be written, and the store takes no records",
    "journal_full": "the journal is at its size limit, and the store takes no records",
    "queue_full": "records come faster than they can be written",
}
# These also stop an SQLite store, which is on the journal's disk.
WHOLE_DISK: tuple[Cause, ...] = ("disk_full", "disk_read_only")

_BY_NUMBER: dict[int | None, Cause] = {
    errno.ENOSPC: "disk_full",
    errno.EDQUOT: "disk_full",
    errno.EFBIG: "disk_full",
    errno.EROFS: "disk_read_only",
}


class JournalFull(OSError):
    """The journal has reached its own size limit."""


def cause_of(error: Exception) -> Cause:
    """Names the failure of a write to the journal."""
    if isinstance(error, JournalFull):
        return "journal_full"
    return _BY_NUMBER.get(getattr(error, "errno", None), "disk_error")
