"""Where traces go, and which requests have one."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from fairgate.config.schema.base import Block, SecretRef


class Tracing(Block, frozen=True, kw_only=True):
    endpoint: str  # a URL for "http", host:port for "grpc"
    protocol: Literal["http", "grpc"] = "http"
    sample_ratio: Annotated[float, Meta(ge=0, le=1)] = 1.0
    token_file: SecretRef | None = None
    ca_file: Path | None = None
    insecure: bool = False
    trust_client_context: bool = False
