"""Where sidecars run."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from fairgate.config.schema.base import BaseUrl, Block, SecretRef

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
