"""Fields of secrets in a KV version 2 engine of Vault or OpenBao. Every call blocks."""

from fairgate.infra.config.vault.kv import forget_fields, read_field, write_field
from fairgate.infra.config.vault.reference import VaultField, parse_reference

__all__ = ["VaultField", "forget_fields", "parse_reference", "read_field", "write_field"]
