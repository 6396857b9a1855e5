"""Reading and writing fields, and the cache of what was read."""

import threading
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Any

from fairgate.infra.config.local_secrets import SecretError
from fairgate.infra.config.schema import Vault
from fairgate.infra.config.vault.reference import VaultField

if TYPE_CHECKING:
    from fairgate.infra.config.vault.client import Answer


@dataclass
class _Cached:
    """One whole secret, so that its fields cost one request and come from one version."""

    # Held while it is fetched: callers share the request, and other secrets do not wait for it.
    lock: threading.Lock = field(default_factory=threading.Lock)
    fields: dict[str, Any] = field(default_factory=dict)
    expires: float = float("-inf")


_cache: dict[tuple[Vault, str, str, int | None], _Cached] = {}


def read_field(settings: Vault, field: VaultField) -> str:
    """The field's value, at most `cache_ttl` old. Raises SecretError."""
    cached = _cache.setdefault((settings, field.mount, field.path, field.version), _Cached())
    with cached.lock:
        # Age counts from the request's start, so a read one `cache_ttl` later always refetches.
        now = monotonic()
        if now >= cached.expires:
            cached.fields = _fetch(settings, field)
            cached.expires = now + settings.cache_ttl
        value = cached.fields.get(field.field)
    if value is None:
        raise SecretError(f"cannot read {field}: the secret has no such field")
    if not isinstance(value, str):
        raise SecretError(f"cannot read {field}: the field is not a string")
    return value


def write_field(settings: Vault, field: VaultField, value: str) -> None:
    """Set one field and keep the others, with only the rights to patch and to create.

    After a SecretError the value may still have been written, if only the answer was lost.
    """
    if field.version is not None:
        raise SecretError(f"cannot write {field}: a version never changes; remove ?version")
    try:
        answer = _merge(settings, field, {field.field: value})
    finally:
        _cache.pop((settings, field.mount, field.path, None), None)
    if not answer.ok:
        raise answer.error(f"cannot write {field}")


def forget_fields() -> None:
    _cache.clear()


def _fetch(settings: Vault, field: VaultField) -> dict[str, Any]:
    answer = _call(settings, "GET", field)
    if not answer.ok:
        raise answer.error(f"cannot read {field}")
    fields = answer.data.get("data")
    if not isinstance(fields, dict):
        raise SecretError(f"cannot read {field}: the answer is not that of a KV version 2 engine")
    return fields


def _merge(settings: Vault, field: VaultField, data: dict[str, str]) -> "Answer":
    patched = _call(settings, "PATCH", field, {"data": data})
    if patched.status != 404:
        return patched
    # Check-and-set, or this could replace a secret that someone has made since. Where the
    # newest version was deleted, the 404 names it.
    options = {"cas": patched.data.get("version", 0)}
    created = _call(settings, "POST", field, {"data": data, "options": options})
    if created.status not in (400, 403):
        return created
    patched = _call(settings, "PATCH", field, {"data": data})
    return created if patched.status == 404 else patched


def _call(settings: Vault, method: str, field: VaultField, body: object = None) -> "Answer":
    # hvac and requests are slow to import, and most configurations have no Vault.
    from fairgate.infra.config.vault.client import call

    query = "" if field.version is None else f"?version={field.version}"
    return call(settings, method, f"/v1/{field.mount}/data/{field.path}{query}", body)
