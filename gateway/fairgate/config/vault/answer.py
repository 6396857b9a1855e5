"""What Vault answered. Its own error texts are never repeated, as they can quote the request."""

from typing import Any

from msgspec import Struct

from fairgate.config.local_secrets import SecretError

_MEANINGS = {
    400: "Vault refused the request; the mount must be KV version 2 and not require check-and-set",
    403: "Vault denied it; the token is wrong, has expired or lacks the right",
    404: "there is no such secret or version, or the mount is not KV version 2",
    405: "the mount is not KV version 2",
    429: "Vault limits the rate of requests",
    503: "Vault is sealed or not ready",
}


class VaultUnavailable(SecretError):
    """The fault is not with one secret, so asking for others is of no use now."""


class Answer(Struct, frozen=True):
    status: int
    # The body's "data" object; empty if it has none.
    data: dict[str, Any]

    @property
    def ok(self) -> bool:
        return self.status in (200, 204)

    def error(self, action: str) -> SecretError:
        redirect = 300 <= self.status < 400
        meaning = _MEANINGS.get(self.status, "Vault failed")
        if redirect:
            meaning = "Vault redirects, which is not followed; set address to the active server"
        kind = VaultUnavailable if redirect or self.status >= 500 else SecretError
        return kind(f"{action}: {meaning} (HTTP {self.status})")
