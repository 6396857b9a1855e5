"""The server through which replicas share their state."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from fairgate.config.schema.base import Block, Seconds, SecretRef


class Valkey(Block, frozen=True, kw_only=True):
    url_file: SecretRef
    ca_file: Path | None = None
    prefix: str = "fairgate"
    timeout: Annotated[Seconds, Meta(ge=0.2, le=30)] = Seconds(1)
