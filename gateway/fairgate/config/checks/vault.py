"""Rules for the `vault` and `key_rotation` blocks, and for references into Vault."""

from fairgate.config.fields import walk_values
from fairgate.config.findings import Findings
from fairgate.config.schema import Config, KeyRotation, SecretRef, Vault
from fairgate.config.values import is_confidential
from fairgate.config.vault.reference import SEGMENT_RULE, is_vault_path

_BLOCK = 'a vault block, like vault { address = "https://HOST:8200" ... }'


def check_vault(config: Config, findings: Findings) -> None:
    if config.vault is not None:
        _settings(config.vault, findings)
    elif findings.sure(config, "vault"):
        _uses_without_a_block(config, findings)
    if config.key_rotation is not None:
        _prefix(config.key_rotation, findings)


def _settings(vault: Vault, findings: Findings) -> None:
    if findings.sure(vault, "address") and not is_confidential(vault.address):
        findings.error(vault, "address", "address: use https; plain http is for loopback only")
    if findings.sure(vault, "token_file") and vault.token_file.kind == "vault":
        message = "token_file: the token cannot come from Vault itself; use a path or env:NAME"
        findings.error(vault, "token_file", message)
    if vault.namespace is not None and not is_vault_path(vault.namespace.removesuffix("/")):
        findings.error(vault, "namespace", f"namespace: each part takes {SEGMENT_RULE}")


def _uses_without_a_block(config: Config, findings: Findings) -> None:
    for block, field, value in walk_values(config):
        if isinstance(value, SecretRef) and value.kind == "vault":
            findings.error(block, field.name, f"{field.key}: a vault: reference needs {_BLOCK}")
    if config.key_rotation is not None:
        findings.error(config, "key_rotation", f"key_rotation needs {_BLOCK}")


def _prefix(rotation: KeyRotation, findings: Findings) -> None:
    if not findings.sure(rotation, "vault_prefix"):
        return
    if "/" not in rotation.vault_prefix or not is_vault_path(rotation.vault_prefix):
        message = (
            'vault_prefix: write MOUNT/PATH with no final "/", like "secret/fairgate/keys"; '
            f"each part takes {SEGMENT_RULE}"
        )
        findings.error(rotation, "vault_prefix", message)
