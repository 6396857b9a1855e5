"""Models, their prices and the servers that run them."""

from decimal import Decimal
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta

from fairgate.infra.config.schema.base import BaseUrl, Block, Cidr, Seconds, SecretRef

ANY_MODEL = "*"  # the model that takes every name that no other has

# "openai" is OpenAI, or any server that copies its API.
Kind = Literal["vllm", "openai", "anthropic", "gemini", "ollama"]
Slots = Annotated[int, Meta(ge=1, le=1_048_576)]
Tokens = Annotated[int, Meta(ge=1, le=10**9)]

_PRIVATE_ENDINGS = (".internal", ".local", ".localhost", ".lan", ".home.arpa", ".svc")


class Cost(Block, frozen=True, kw_only=True):
    """Prices per million tokens. Cache reads and writes cost what input costs unless priced."""

    unit: Literal["gpu_hours", "usd"] = "gpu_hours"
    input_per_mtok: Decimal = Decimal(0)
    output_per_mtok: Decimal = Decimal(0)
    cached_per_mtok: Decimal | None = None
    cache_write_per_mtok: Decimal | None = None
    cache_write_1h_per_mtok: Decimal | None = None
    audio_per_hour: Decimal = Decimal(0)


class Upstream(Block, frozen=True, kw_only=True):
    name: str
    base_url: BaseUrl
    kind: Kind = "vllm"
    key_file: SecretRef | None = None
    ca_file: Path | None = None
    capacity: Slots | None = None
    hosted: bool | None = None
    proxy_url: BaseUrl | None = None
    issuer: str | None = None
    timeout: Seconds | None = None  # for the first content
    finish_within: Seconds | None = None  # after the client has left; absent: cancel at once

    @property
    def is_hosted(self) -> bool:
        """Whether a prompt that is sent there leaves the site."""
        if self.hosted is not None:
            return self.hosted
        if self.kind in ("openai", "ollama"):
            return self.proxy_url is not None or _is_public(self.base_url)
        return self.kind != "vllm"

    @property
    def engine(self) -> str:
        """The same for all upstream blocks that reach one server in the same way."""
        # One URL of a provider stands for many accounts, each with its own limits.
        account = self.kind != "vllm" and self.is_hosted and self.name
        parts = (self.base_url, self.ca_file, self.proxy_url, account)
        return " ".join(str(part) for part in parts if part)


class Discover(Block, frozen=True, kw_only=True):
    """Upstreams that come and go: the files of a folder, or the addresses of a DNS name."""

    folder: Path | None = None
    dns: BaseUrl | None = None
    networks: tuple[Cidr, ...]
    capacity: Slots | None = None  # of each upstream
    interval: Seconds = Seconds(5)
    kind: Literal["vllm", "openai", "ollama"] = "vllm"
    ca_file: Path | None = None


class Model(Block, frozen=True, kw_only=True, rename={"class_": "class"}):
    name: str
    upstream_model: str | None = None
    pool: str | None = None
    class_: Literal["interactive", "batch", "guard"] = "interactive"
    key_file: SecretRef | None = None
    extra_fields: tuple[str, ...] = ()
    media_hosts: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    fallback_after: Seconds | None = None  # of waiting for a slot
    drop: tuple[str, ...] = ()
    max_tokens: Tokens | None = None
    context_window: Tokens | None = None
    cache_markers: bool = False
    thinking_budgets: bool = False
    cost: Cost | None = None
    upstream: tuple[Upstream, ...] = ()
    discover: Discover | None = None

    @property
    def is_hosted(self) -> bool:
        return any(upstream.is_hosted for upstream in self.upstream)


@lru_cache(maxsize=1024)
def _is_public(url: str | None) -> bool:
    """By its looks alone, so that every replica agrees. No provider serves plain HTTP."""
    parts = urlsplit(url or "")
    if parts.scheme != "https":
        return False
    host = (parts.hostname or "").removesuffix(".")
    try:
        return ip_address(host).is_global
    except ValueError:
        return "." in host and not host.endswith(_PRIVATE_ENDINGS)
