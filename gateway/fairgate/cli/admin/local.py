"""The gateway that runs from this folder, or from a given configuration."""

import os
from dataclasses import dataclass
from pathlib import Path

from fairgate.cli.admin.failures import Exit, Failure
from fairgate.cli.configuration import DEFAULT_CONFIG, load_or_exit
from fairgate.config.schema import Address, SecretRef
from fairgate.config.values import is_loopback

DEFAULT_LISTEN = Address("127.0.0.1", 8080)
DEFAULT_STATE_DIR = Path(".fairgate")

_EVERY_INTERFACE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class LocalGateway:
    url: str | None  # None if the system chooses its port
    master_key: SecretRef | None
    certificate: Path | None = None


def find_local(config: Path | None, state_dir: Path | None) -> LocalGateway:
    if config is None and (state_dir or not os.path.lexists(DEFAULT_CONFIG)):
        key = (state_dir or DEFAULT_STATE_DIR).absolute() / "master.key"
        is_meant = state_dir is not None or os.path.lexists(key)
        return LocalGateway(
            _url("http", DEFAULT_LISTEN), SecretRef("file", str(key)) if is_meant else None
        )
    loaded = load_or_exit(config or DEFAULT_CONFIG, check_secrets=False)
    host = _EVERY_INTERFACE.get(loaded.listen.host, loaded.listen.host)
    # A file that merely lies in this folder must not send a secret over the network.
    if config is None and not is_loopback(host):
        raise Failure(
            f"./{DEFAULT_CONFIG} listens on {host}, which may be another machine. To use it, give "
            f"-c {DEFAULT_CONFIG}; otherwise give --url and a token.",
            Exit.USAGE,
        )
    url = _url("https" if loaded.tls else "http", Address(host, loaded.listen.port))
    return LocalGateway(url, loaded.master_key_file, loaded.tls.cert_file if loaded.tls else None)


def _url(scheme: str, address: Address) -> str | None:
    host = f"[{address.host}]" if ":" in address.host else address.host
    return f"{scheme}://{host.lower()}:{address.port}" if address.port else None
