"""The response cache.

Settings of the process's own log.

Settings of the MCP tool gateway.

Where sidecars run.

Where traces go, and which requests have one.

The server through which replicas share their state.
"""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from fairgate.infra.config.schema.base import KIB, MIB, BaseUrl, Block, Seconds, SecretRef, Url


class Cache(Block, frozen=True, kw_only=True):
    ttl: Seconds = Seconds(300)
    sampled: bool = False
    max_entries: Annotated[int, Meta(ge=1, le=10_000_000)] = 10_000
    max_bytes: Annotated[int, Meta(ge=1)] = 256 * MIB
    max_entry_bytes: Annotated[int, Meta(ge=1, le=64 * MIB)] = MIB
    # Both matter only with a `valkey` block.
    shared: bool = True
    shared_wait: Seconds = Seconds(0.25)


class Log(Block, frozen=True, kw_only=True):
    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"
    access: bool = False


class Mcp(Block, frozen=True, kw_only=True):
    separator: Literal[".", "__"] = "."
    list_ttl: Seconds = Seconds(60)
    list_wait: Seconds = Seconds(3)


class McpServer(Block, frozen=True, kw_only=True):
    keeper: ClassVar[str] = "mcp"

    name: str
    url: Url
    token_file: SecretRef | None = None
    ca_file: Path | None = None
    protocol: Literal["2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26"] | None = None
    timeout: Annotated[Seconds, Meta(ge=1, le=600)] = Seconds(60)
    max_response_bytes: Annotated[int, Meta(ge=KIB, le=64 * MIB)] = 8 * MIB


# Each sidecar is also an extra of the distribution, which brings these modules.
MODULES = {
    "exporter": ("aiobotocore",),
    "guardrails": ("presidio_analyzer", "re2"),
    "mcp": ("mcp",),
}
# The kind of block that needs each sidecar.
USED_BY = {"exporter": "export", "guardrails": "guardrail", "mcp": "mcp_server"}


class Sidecar(Block, frozen=True, kw_only=True):
    """With `urls` it runs elsewhere; without, as children of the gateway."""

    name: str
    processes: Annotated[int, Meta(ge=1, le=64)] | None = None
    urls: tuple[BaseUrl, ...] = ()
    token_file: SecretRef | None = None
    ca_file: Path | None = None
    gateway_url: BaseUrl | None = None


class Tracing(Block, frozen=True, kw_only=True):
    endpoint: str  # a URL for "http", host:port for "grpc"
    protocol: Literal["http", "grpc"] = "http"
    sample_ratio: Annotated[float, Meta(ge=0, le=1)] = 1.0
    token_file: SecretRef | None = None
    ca_file: Path | None = None
    insecure: bool = False
    trust_client_context: bool = False


class Valkey(Block, frozen=True, kw_only=True):
    url_file: SecretRef
    ca_file: Path | None = None
    prefix: str = "fairgate"
    timeout: Annotated[Seconds, Meta(ge=0.2, le=30)] = Seconds(1)
