"""The secrets that serving needs, all read in one go so that a reload is all or nothing."""

from dataclasses import dataclass

from fairgate.config.schema import Config, SecretRef
from fairgate.config.secrets import read_secret, read_secret_bytes
from fairgate.config.signing_keys import SigningKey, read_signing_key


@dataclass(frozen=True, repr=False)
class Secrets:
    master_key: str
    metrics_token: str | None
    salt_key: bytes | None
    upstream_keys: dict[SecretRef, str]
    sidecar_tokens: dict[SecretRef, str]
    signing_key: SigningKey | None
    previous_signing_key: SigningKey | None
    client_secret: str | None
    scim_token: str | None


def read_secrets(config: Config) -> Secrets:
    """Blocks, and raises `SecretError`."""
    token, salt = config.metrics_token_file, config.cache_salt_key_file
    keys = {model.key_file for model in config.model}
    keys |= {upstream.key_file for model in config.model for upstream in model.upstream}
    tokens = {sidecar.token_file for sidecar in config.sidecars_needed().values()}
    signing, previous = config.audit.signing_key_file, config.audit.previous_signing_key_file
    client = config.sso.client_secret_file if config.sso else None
    return Secrets(
        master_key=read_secret(config.master_key_file),
        metrics_token=read_secret(token) if token else None,
        salt_key=read_secret_bytes(salt) if salt and config.cache_isolation != "none" else None,
        upstream_keys={key: read_secret(key) for key in keys if key is not None},
        sidecar_tokens={ref: read_secret(ref) for ref in tokens if ref is not None},
        signing_key=read_signing_key(signing) if signing else None,
        previous_signing_key=read_signing_key(previous) if previous else None,
        client_secret=read_secret(client) if client else None,
        scim_token=read_secret(config.scim.token_file) if config.scim else None,
    )
