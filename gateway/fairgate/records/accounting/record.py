"""One request's record, and its form in the journal: a JSON object on a line.

Journals outlive upgrades. A field added later needs a default, and no field may be renamed.
"""

import json
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

from fairgate.infra.config.values import NAME_PATTERN

MAX_TAGS = 16

# Bounds are checked when a line is read. They give both databases the same range, and keep the
# sums of a report inside 64 bits.
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Wide = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Tag = Annotated[str, Meta(pattern=rf"\A(?:{NAME_PATTERN.pattern})\Z")]


class Record(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """What one request used and cost. It holds no prompt, answer or secret."""

    id: str
    time_ms: Wide  # Unix time at the request's end
    org: str
    team: str
    key_id: str
    model: str
    pool: str  # empty for a model without one
    upstream: str
    route: str
    status: Annotated[int, Meta(ge=0, le=999)]  # 499 when the client left
    prompt_tokens: Count
    completion_tokens: Count
    cached_tokens: Count
    cache_write_tokens: Count
    cost: Wide  # in 10^-12 of `unit`
    unit: str
    share_usage: Annotated[float, Meta(ge=0, le=1e18)]
    latency_ms: Count
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)]
    borrowed: bool
    stream: bool
    estimated: bool
    project: str = ""
    user_id: str = ""  # the key's owner, by random id
    tags: Annotated[tuple[Tag, ...], Meta(max_length=MAX_TAGS)] = ()


_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(Record)


def encode(records: Sequence[Record]) -> bytes:
    """Gives one line for each record, even for an invalid one, which is rejected when read."""
    try:
        return _encoder.encode_lines(records)
    except (TypeError, ValueError, OverflowError):
        lines = (json.dumps(msgspec.structs.asdict(record), default=repr) for record in records)
        return "".join(line + "\n" for line in lines).encode()


def decode(lines: Sequence[bytes]) -> tuple[list[Record], list[bytes]]:
    """Returns the records, and the lines that are not valid records."""
    records, unreadable = [], []
    for line in lines:
        try:
            records.append(_decoder.decode(line))
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if line:
                unreadable.append(line)
    return records, unreadable
