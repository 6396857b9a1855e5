"""Settings of guardrails."""

from fairgate.config.schema.base import Block


class Guardrail(Block, frozen=True, kw_only=True):
    name: str
