"""Keeping tenants out of each other's engine caches, where a hit shows in the timing."""

import hmac
from base64 import urlsafe_b64encode

from fairgate.tenancy.authenticator import Caller

MAX_SCOPES = 100_000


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
    def __init__(self, level: str, key: bytes | None) -> None:
        self._level = level
        self._key = key
        self._scopes: dict[str, Scope] = {}

    def scope(self, caller: Caller) -> Scope:
        level = self._level
        name = caller.org if level == "org" else caller.team if level == "team" else caller.key_id
        if (scope := self._scopes.get(name)) is None:
            if len(self._scopes) >= MAX_SCOPES:
                self._scopes.clear()  # each is two microseconds to make again
            scope = self._scopes[name] = Scope(self._key, f"{level}:{name}")
        return scope


def _mac(key: bytes, text: str) -> str:
    # vLLM refuses "/" in a salt, hence the URL alphabet.
    return urlsafe_b64encode(hmac.digest(key, text.encode(), "sha256")).rstrip(b"=").decode()
