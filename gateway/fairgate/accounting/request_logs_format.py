"""The lines and objects of request logs. Making them takes time, so it is done on a thread."""

import codecs
import zlib
from datetime import UTC, datetime, timedelta
from secrets import randbits
from time import monotonic, time_ns
from typing import NamedTuple

import msgspec

from fairgate.accounting.pricing import amount_text
from fairgate.accounting.record import Record
from fairgate.config.schema import KIB, MIB
from fairgate.config.schema.exports import Logging
from fairgate.exports.backlog import Parcel

MAX_OBJECT_BYTES = 8 * MIB
# More than zlib holds back, together with what it adds to 8 MiB that do not compress.
_SLACK_BYTES = 256 * KIB
_EPOCH = datetime.fromtimestamp(0, UTC)
# Listed, so that a new field of `Record` does not reach a locked bucket by accident.
_FIELDS = (
    *("org", "team", "project", "key_id", "user_id", "model", "pool", "upstream", "route"),
    *("prompt_tokens", "completion_tokens", "cached_tokens", "cache_write_tokens", "unit"),
    *("latency_ms", "status", "priority", "borrowed", "stream", "estimated", "tags"),
)


class Content(NamedTuple):
    request: bytes
    request_truncated: bool
    response: bytes | bytearray
    response_truncated: bool


def line(record: Record, content: Content | None) -> bytes:
    time = (_EPOCH + timedelta(milliseconds=record.time_ms)).isoformat(timespec="milliseconds")
    fields: dict[str, object] = {"request_id": record.id, "time": time.replace("+00:00", "Z")}
    fields |= {name: getattr(record, name) for name in _FIELDS}
    fields["cost"] = msgspec.Raw(amount_text(record.cost))
    if content is not None:
        fields["content"] = content._asdict() | {
            "request": _value(content.request, content.request_truncated),
            "response": _value(content.response, content.response_truncated),
        }
    return msgspec.json.encode(fields) + b"\n"


def _value(data: bytes | bytearray, truncated: bool) -> object:
    """Whole JSON as it is, on one line; anything else as a string."""
    if not truncated:
        try:
            return msgspec.Raw(msgspec.json.format(data.decode(), indent=-1))
        except (ValueError, RecursionError):
            pass
    # A character that the cut has split is left out.
    return codecs.getincrementaldecoder("utf-8")("replace").decode(data, final=not truncated)


class Batch:
    """An object in the making."""

    def __init__(self, block: Logging) -> None:
        self.block = block
        self.records = 0
        self.due = monotonic() + block.batch_interval
        self._gzip = zlib.compressobj(level=3, wbits=31)
        self._body = bytearray()

    def has_room_for(self, text: bytes) -> bool:
        return len(self._body) + len(text) + _SLACK_BYTES <= MAX_OBJECT_BYTES

    def add(self, text: bytes) -> None:
        self._body += self._gzip.compress(text)
        self.records += 1

    def seal(self) -> Parcel:
        block, now = self.block, time_ns()
        day = datetime.fromtimestamp(now // 10**9, UTC)
        # Random rather than counted, because other processes write under the same names.
        key = f"requests/{block.name}/{day:%Y/%m/%d}/{now}-{randbits(48)}.jsonl.gz"
        body = bytes(self._body) + self._gzip.flush()
        return Parcel(block.destination, key, body, block.lock, self.records)
