"""Settings of the MCP tool gateway."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from fairgate.config.schema.base import KIB, MIB, Block, Seconds, SecretRef, Url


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
