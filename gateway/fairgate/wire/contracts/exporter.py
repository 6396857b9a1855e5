"""The exporter sidecar's API. Keys are relative to the export's prefix, and bytes are Base64."""

import re
from typing import Literal

from msgspec import Struct

PUT = "/v1/put"  # Put -> Spooled
NEWEST = "/v1/newest"  # Newest -> Found
READ = "/v1/read"  # Read -> Found
STATUS = "/v1/status"  # AskStatus -> Status

MAX_OBJECT_BYTES = 64 * 1024 * 1024
MAX_KEY_CHARS = 500
KEY_RULE = "names of ASCII letters, digits and . _ @ + = -, joined by /, none starting with a dot"

_NAME = re.compile(r"[A-Za-z0-9_@+=-][A-Za-z0-9._@+=-]{0,199}")


def is_key(text: str) -> bool:
    """Whether the text is a valid key: one that means the same to every bucket and file system."""
    return len(text) <= MAX_KEY_CHARS and all(map(_NAME.fullmatch, text.split("/")))


class Put(Struct):
    export: str
    key: str
    body: bytes
    lock: bool  # under the export's lock_mode and retention, if it has them


class Spooled(Struct):
    waiting: int  # the export's objects in this instance's spool, the new one included


class Newest(Struct):
    export: str
    prefix: str


class Read(Struct):
    export: str
    key: str


class Stored(Struct):
    """An object as it was first written, whatever has overwritten or hidden it since."""

    key: str
    body: bytes


class Found(Struct):
    object: Stored | None


class AskStatus(Struct):
    pass


class Problem(Struct):
    """Why deliveries are held up. `unavailable` may pass; the others need an operator."""

    kind: Literal["unavailable", "refused", "no_lock"]
    message: str


class Failure(Struct):
    """An object that was given up."""

    key: str
    reason: str
    time: float


class ExportStatus(Struct):
    waiting: int
    waiting_bytes: int
    lag: float  # seconds that the oldest object has waited
    delivered: int  # this and the next two count from the start of the run
    retries: int
    failed: int
    problem: Problem | None = None
    last_failure: Failure | None = None  # of any run


class Status(Struct):
    run: str  # changes when the process does
    exports: dict[str, ExportStatus]
