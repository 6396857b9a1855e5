"""The server through which replicas share their state."""

from pathlib import Path

from fairgate.config.schema.base import Block, Seconds, SecretRef


class Valkey(Block, frozen=True, kw_only=True):
    url_file: SecretRef
    ca_file: Path | None = None
    prefix: str = "fairgate"
    timeout: Seconds = Seconds(1)
