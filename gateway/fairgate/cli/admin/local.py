"""The gateway that runs from this folder, or from a given configuration."""

import os
from dataclasses import dataclass
from pathlib import Path

from fairgate.cli.configuration import DEFAULT_CONFIG, DEFAULT_STATE_DIR, found_config, load_or_exit
from fairgate.cli.failures import Exit, Failure
from fairgate.cli.whereabouts import running_url
from fairgate.config.schema import Address, SecretRef
from fairgate.config.values import is_loopback

DEFAULT_LISTEN = Address("127.0.0.1", 8080)

_EVERY_INTERFACE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class LocalGateway:
    url: str | None  # None if the system chooses its port
    master_key: SecretRef | None
    certificate: Path | None = None


def find_local(config: Path | None, state_dir: Path | None) -> LocalGateway:
    if config is None and (state_dir or not found_config()):
        return _without_a_file(state_dir)
    loaded = load_or_exit(config or DEFAULT_CONFIG, check_secrets=False)
    certificate = loaded.tls.cert_file if loaded.tls else None
    if url := running_url(loaded.state_dir, config or DEFAULT_CONFIG):
        return LocalGateway(url, loaded.master_key_file, certificate)
    listen = loaded.admin_listen or loaded.listen
    host = _EVERY_INTERFACE.get(listen.host, listen.host)
    # A file that merely lies in this folder must not send a secret over the network.
    if config is None and not is_loopback(host):
        raise Failure(
            f"./{DEFAULT_CONFIG} listens on {host}, which may be another machine. To use it, give "
            f"-c {DEFAULT_CONFIG}; otherwise give --url and a token.",
            Exit.USAGE,
        )
    url = _url("https" if loaded.tls else "http", Address(host, listen.port))
    return LocalGateway(url, loaded.master_key_file, certificate)


def _without_a_file(state_dir: Path | None) -> LocalGateway:
    folder = (state_dir or DEFAULT_STATE_DIR).absolute()
    key = folder / "master.key"
    if state_dir is None and not os.path.lexists(key):
        return LocalGateway(_url("http", DEFAULT_LISTEN), None)
    if url := running_url(folder, None):
        return LocalGateway(url, SecretRef("file", str(key)))
    # The usual port is no guess to make with a master key.
    raise Failure(
        f"No gateway is running from {folder}. Start it, or give --url and a token.",
        Exit.UNAVAILABLE,
    )


def _url(scheme: str, address: Address) -> str | None:
    host = f"[{address.host}]" if ":" in address.host else address.host
    return f"{scheme}://{host.lower()}:{address.port}" if address.port else None
