"""Keeping tenants out of each other's engine caches, where a hit shows in the timing."""

import hmac
from base64 import urlsafe_b64encode
from functools import lru_cache

from fairgate.config.schema import Config
from fairgate.config.secrets import read_secret_bytes
from fairgate.tenancy.authenticator import Caller


class Scope:
    """The callers who may share cached prompts and media."""

    def __init__(self, key: bytes | None, name: str) -> None:
        self._key = key
        self._name = name
        # Stable, or nothing would ever be cached; secret, or another tenant could present it.
        self.salt = _mac(key, name) if key else None

    def media_uuid(self, uuid: str) -> str:
        return "fg-" + _mac(self._key, f"{self._name}\0{uuid}") if self._key else uuid


class Isolation:
    def __init__(self, config: Config) -> None:
        self._level = config.cache_isolation
        reference = config.cache_salt_key_file
        self._key = read_secret_bytes(reference) if reference and self._level != "none" else None
        self.scope = lru_cache(maxsize=100_000)(self._scope)

    def _scope(self, caller: Caller) -> Scope:
        names = {"org": caller.org, "team": caller.team, "key": caller.key_id, "none": ""}
        return Scope(self._key, f"{self._level}:{names[self._level]}")


def _mac(key: bytes, text: str) -> str:
    # vLLM refuses "/" in a salt, hence the URL alphabet.
    return urlsafe_b64encode(hmac.digest(key, text.encode(), "sha256")).rstrip(b"=").decode()
