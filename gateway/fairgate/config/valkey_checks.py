"""Rules for the `valkey` block, and for the URL that it refers to."""

from urllib.parse import unquote, urlsplit

from msgspec import Struct

from fairgate.config.findings import Findings
from fairgate.config.names import NAME_PATTERN, NAME_RULE
from fairgate.config.schema import Config, Valkey

MIN_TIMEOUT = 0.2
MAX_TIMEOUT = 30.0

_TLS = {"valkey": False, "redis": False, "valkeys": True, "rediss": True}
_URL_RULE = "the URL must be valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB], or valkeys:// for TLS"


class Endpoint(Struct, frozen=True):
    host: str
    port: int
    db: int
    username: str | None
    password: str | None
    tls: bool

    def __repr__(self) -> str:
        return "Endpoint(...)"


def parse_url(url: str, *, has_ca_file: bool) -> Endpoint:
    """Raises a `ValueError` that quotes nothing: a typo can move the password into any part."""
    try:
        parts = urlsplit(url)
        port, db, tls = parts.port or 6379, int(parts.path.strip("/") or 0), _TLS[parts.scheme]
    except (KeyError, ValueError):
        raise ValueError(_URL_RULE) from None
    if not parts.hostname or parts.query or parts.fragment or db < 0 or not url.isprintable():
        raise ValueError(_URL_RULE)
    if has_ca_file and not tls:
        raise ValueError("ca_file is set, so the URL must start with valkeys://")
    username, password = (unquote(part or "") or None for part in (parts.username, parts.password))
    return Endpoint(parts.hostname, port, db, username, password, tls)


def url_problem(valkey: Valkey, url: str) -> str | None:
    try:
        parse_url(url, has_ca_file=valkey.ca_file is not None)
    except ValueError as error:
        return str(error)
    return None


def check_valkey(config: Config, findings: Findings) -> None:
    if (valkey := config.valkey) is None:
        return
    if not NAME_PATTERN.fullmatch(valkey.prefix):
        findings.error(valkey, "prefix", f"prefix: use {NAME_RULE}")
    if not MIN_TIMEOUT <= valkey.timeout <= MAX_TIMEOUT:
        findings.error(valkey, "timeout", 'timeout: must be from "200ms" to "30s"')
    if config.store.kind == "memory":
        message = 'replicas need a store that they share, and kind = "memory" is not one'
        findings.error(config.store, "kind", message)
