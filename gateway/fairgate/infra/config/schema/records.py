"""Settings of the audit log.

Settings of exports and request logs.
"""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from fairgate.infra.config.schema.base import MIB, BaseUrl, Block, Seconds, SecretRef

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


class Export(Block, frozen=True, kw_only=True):
    keeper: ClassVar[str] = "exporter"

    name: str
    kind: str  # "s3" or "file"; the checks have advice for other kinds
    path: Path | None = None
    endpoint: BaseUrl | None = None
    region: str = "us-east-1"
    bucket: str | None = None
    path_style: bool = False
    access_key_file: SecretRef | None = None
    secret_key_file: SecretRef | None = None
    ca_file: Path | None = None
    prefix: str = ""
    lock_mode: Literal["COMPLIANCE", "GOVERNANCE"] | None = None
    retention: Annotated[Seconds, Meta(ge=1, le=100 * 8760 * 3600)] | None = None  # as in S3
    queue_size: Annotated[int, Meta(ge=1, le=1_000_000)] = 1024
    queue_bytes: Annotated[int, Meta(ge=1)] = 256 * MIB


class Logging(Block, frozen=True, kw_only=True):
    name: str
    teams: tuple[str, ...]
    destination: str
    content: bool = False
    max_content_bytes: Annotated[int, Meta(ge=1, le=16 * MIB)] = MIB
    batch_records: Annotated[int, Meta(ge=1, le=1_000_000)] = 500
    batch_interval: Seconds = Seconds(60)
    lock: bool = False
