"""Settings of the MCP tool gateway."""

from fairgate.config.schema.base import Block


class Mcp(Block, frozen=True, kw_only=True):
    pass


class McpServer(Block, frozen=True, kw_only=True):
    name: str
