"""Settings of the audit log."""

from fairgate.config.schema.base import Block


class Audit(Block, frozen=True, kw_only=True):
    pass
