"""Settings of exports and request logs."""

from fairgate.config.schema.base import Block


class Export(Block, frozen=True, kw_only=True):
    name: str


class Logging(Block, frozen=True, kw_only=True):
    name: str
