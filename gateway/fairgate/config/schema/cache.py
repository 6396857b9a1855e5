"""The response cache."""

from typing import Annotated

from msgspec import Meta

from fairgate.config.schema.base import MIB, Block, Seconds


class Cache(Block, frozen=True, kw_only=True):
    ttl: Seconds = Seconds(300)
    sampled: bool = False
    max_entries: Annotated[int, Meta(ge=1, le=10_000_000)] = 10_000
    max_bytes: Annotated[int, Meta(ge=1)] = 256 * MIB
    max_entry_bytes: Annotated[int, Meta(ge=1, le=64 * MIB)] = MIB
    # Both matter only with a `valkey` block.
    shared: bool = True
    shared_wait: Seconds = Seconds(0.25)
