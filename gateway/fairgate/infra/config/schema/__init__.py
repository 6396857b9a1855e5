"""Every setting, with its type, bounds and default. The HCL decoder is driven by these structs.

A field that holds a struct is a block, a tuple of structs is a labelled block (the label goes
to `name`), and anything else is an attribute.
"""

from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from fairgate.infra.config.schema.base import KIB as KIB
from fairgate.infra.config.schema.base import LOOPBACK as LOOPBACK
from fairgate.infra.config.schema.base import MIB as MIB
from fairgate.infra.config.schema.base import Address as Address
from fairgate.infra.config.schema.base import BaseUrl as BaseUrl
from fairgate.infra.config.schema.base import Block as Block
from fairgate.infra.config.schema.base import Cidr as Cidr
from fairgate.infra.config.schema.base import Seconds as Seconds
from fairgate.infra.config.schema.base import SecretRef as SecretRef
from fairgate.infra.config.schema.base import Tls as Tls
from fairgate.infra.config.schema.base import Url as Url
from fairgate.infra.config.schema.base import Vault as Vault
from fairgate.infra.config.schema.guardrails import Guardrail
from fairgate.infra.config.schema.identity import Jwt, Scim, Sso
from fairgate.infra.config.schema.models import Cost as Cost
from fairgate.infra.config.schema.models import Discover as Discover
from fairgate.infra.config.schema.models import Model as Model
from fairgate.infra.config.schema.models import Upstream as Upstream
from fairgate.infra.config.schema.records import Audit, Export, Logging
from fairgate.infra.config.schema.services import (
    USED_BY,
    Cache,
    Log,
    Mcp,
    McpServer,
    Sidecar,
    Tracing,
)
from fairgate.infra.config.schema.services import Valkey as Valkey


class Team(Block, frozen=True, kw_only=True):
    name: str
    share: Decimal | None = None


class Org(Block, frozen=True, kw_only=True):
    name: str
    share: Decimal = Decimal(0)
    team: tuple[Team, ...] = ()


class Pool(Block, frozen=True, kw_only=True):
    name: str
    capacity: Annotated[int, Meta(ge=1, le=1_048_576)]
    overcommit: Annotated[float, Meta(ge=1, le=1000)] = 1.0
    reclaim: Literal["auto", "engine", "cancel"] = "auto"
    reclaim_grace: Seconds = Seconds(5)
    max_slowdown: Annotated[float, Meta(ge=1, le=1000)] = 2.0
    max_wait: Seconds = Seconds(240)
    max_waiting: Annotated[int, Meta(ge=0, le=1_000_000)] = 10_000
    max_waiting_bytes: Annotated[int, Meta(ge=1)] = 512 * MIB


class Store(Block, frozen=True, kw_only=True):
    kind: Literal["sqlite", "memory", "postgres"] = "sqlite"
    dsn_file: SecretRef | None = None
    # How many records may wait in memory while the journal cannot be written.
    queue_size: Annotated[int, Meta(ge=1, le=10_000_000)] = 100_000
    # Whether requests are refused once that many do, or once budgets are three refreshes old.
    fail_closed: bool = True
    budget_refresh: Seconds = Seconds(10)
    usage_retention: Annotated[Seconds, Meta(ge=24 * 3600)] | None = None
    batch_size: Annotated[int, Meta(ge=1, le=100_000)] = 2000


class FairShare(Block, frozen=True, kw_only=True):
    half_life: Seconds = Seconds(168 * 3600)


class Limits(Block, frozen=True, kw_only=True):
    max_body_bytes: Annotated[int, Meta(ge=1, le=1024 * MIB)] = 32 * MIB
    max_audio_bytes: Annotated[int, Meta(ge=1, le=1024 * MIB)] = 25 * MIB
    max_header_bytes: Annotated[int, Meta(ge=KIB, le=16 * KIB)] = 16 * KIB
    max_response_bytes: Annotated[int, Meta(ge=1, le=1024 * MIB)] = 64 * MIB
    max_connections: Annotated[int, Meta(ge=1, le=1_000_000)] = 50_000
    read_header_timeout: Seconds = Seconds(10)
    read_timeout: Seconds = Seconds(60)
    write_timeout: Seconds = Seconds(60)
    idle_timeout: Seconds = Seconds(120)
    connect_timeout: Seconds = Seconds(5)
    stream_keep_alive: Seconds = Seconds(15)
    max_request_duration: Seconds = Seconds(3600)
    drain_delay: Seconds | None = None
    drain_timeout: Seconds = Seconds(25)


class Health(Block, frozen=True, kw_only=True):
    interval: Seconds = Seconds(5)
    timeout: Seconds = Seconds(2)
    cooldown: Seconds = Seconds(10)
    breaker_failures: Annotated[int, Meta(ge=0, le=1_000_000)] = 5
    hosted_interval: Seconds = Seconds(60)
    # Absent: "/health" for vLLM, the list of models for other servers.
    path: str | None = None


class Policy(Block, frozen=True, kw_only=True):
    name: str
    teams: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    require_tags: bool = False
    max_body_bytes: Annotated[int, Meta(ge=1, le=1024 * MIB)] | None = None
    max_response_bytes: Annotated[int, Meta(ge=1, le=1024 * MIB)] | None = None


class Tags(Block, frozen=True, kw_only=True):
    header: str = "X-Fairgate-Tags"
    allowed: tuple[str, ...] = ()


class Access(Block, frozen=True, kw_only=True):
    allow: tuple[Cidr, ...]


class Routes(Block, frozen=True, kw_only=True):
    """Absent: inference and admin answer everyone; metrics and healthz answer loopback."""

    inference: Access | None = None
    admin: Access | None = None
    metrics: Access | None = None
    healthz: Access | None = None


class KeyRotation(Block, frozen=True, kw_only=True):
    vault_prefix: str
    check_interval: Seconds = Seconds(3600)


class Smtp(Block, frozen=True, kw_only=True, rename={"from_": "from"}):
    server: Address
    from_: str
    to: tuple[str, ...]
    username: str | None = None
    password_file: SecretRef | None = None


class Alerts(Block, frozen=True, kw_only=True):
    webhook_url: Url | None = None
    webhook_token_file: SecretRef | None = None
    ca_file: Path | None = None
    smtp: Smtp | None = None


class Config(Block, frozen=True, kw_only=True):
    listen: Address = Address("127.0.0.1", 8080)
    admin_listen: Address | None = None
    state_dir: Path = Path(".fairgate")
    master_key_file: SecretRef
    metrics_token_file: SecretRef | None = None
    cache_isolation: Literal["org", "team", "key", "none"] = "org"
    cache_salt_key_file: SecretRef | None = None
    retries: Annotated[int, Meta(ge=0, le=10)] = 2
    retry_backoff: Seconds = Seconds(0.1)
    retry_max_wait: Seconds = Seconds(10)
    default_model: str | None = None
    key_cache_ttl: Seconds = Seconds(30)
    auth_failures_per_minute: Annotated[int, Meta(ge=0, le=10_000)] = 60
    trusted_proxies: tuple[Cidr, ...] = ()
    # For every key; zero is no limit. A key's own `rpm` replaces the first two.
    rate_limit_rpm: Annotated[int, Meta(ge=0, le=10**9)] = 0
    rate_limit_burst: Annotated[int, Meta(ge=0, le=10**9)] = 0
    budget_usd_daily: Decimal = Decimal(0)
    budget_tokens_daily: Annotated[int, Meta(ge=0, le=10**15)] = 0
    # The most output tokens of one sequence that a request holds against its budgets.
    budget_hold_tokens: Annotated[int, Meta(ge=1, le=10**7)] = 4096
    tls: Tls | None = None
    log: Log = Log()
    tracing: Tracing | None = None
    routes: Routes = Routes()
    tags: Tags = Tags()
    vault: Vault | None = None
    key_rotation: KeyRotation | None = None
    alerts: Alerts | None = None
    store: Store = Store()
    valkey: Valkey | None = None
    cache: Cache | None = None
    fairshare: FairShare = FairShare()
    limits: Limits = Limits()
    health: Health = Health()
    audit: Audit = Audit()
    mcp: Mcp = Mcp()
    jwt: Jwt | None = None
    sso: Sso | None = None
    scim: Scim | None = None
    org: tuple[Org, ...] = ()
    pool: tuple[Pool, ...] = ()
    model: tuple[Model, ...] = ()
    policy: tuple[Policy, ...] = ()
    export: tuple[Export, ...] = ()
    logging: tuple[Logging, ...] = ()
    guardrail: tuple[Guardrail, ...] = ()
    mcp_server: tuple[McpServer, ...] = ()
    sidecar: tuple[Sidecar, ...] = ()

    def sidecars_needed(self) -> dict[str, Sidecar]:
        needed = (name for name, blocks in USED_BY.items() if getattr(self, blocks))
        written = {block.name: block for block in self.sidecar}
        return {name: written.get(name, Sidecar(name=name)) for name in needed}
