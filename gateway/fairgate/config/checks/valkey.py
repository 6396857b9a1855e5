"""Rules for the `valkey` block, and for the URL that it refers to."""

from fairgate.config.findings import Findings
from fairgate.config.names import NAME_PATTERN, NAME_RULE
from fairgate.config.schema import Config, Valkey
from fairgate.config.valkey_url import parse_url

MIN_TIMEOUT = 0.2
MAX_TIMEOUT = 30.0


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
