"""Settings of the audit log."""

from typing import Literal

from fairgate.config.schema.base import Block, Seconds, SecretRef

Kind = Literal["admin", "auth", "scim", "system", "guardrail", "tool"]


class Audit(Block, frozen=True, kw_only=True):
    signing_key_file: SecretRef | None = None
    previous_signing_key_file: SecretRef | None = None
    checkpoint_interval: Seconds = Seconds(300)
    anchor: str | None = None
    anchor_max_lag: Seconds | None = None
    retention: dict[str, Seconds] | None = None  # by kind
    prune_interval: Seconds = Seconds(24 * 3600)

    @property
    def max_lag(self) -> float:
        return self.anchor_max_lag or 3 * self.checkpoint_interval
