"""Secrets of keys and tokens. The store holds a secret's SHA-256, never the secret."""

import hashlib
import secrets

KEY_PREFIX = "fg-"
TOKEN_PREFIX = "fga-"
# Of the id of a key that has no secret, and stands for a person's access tokens.
JWT_KEY_PREFIX = "jwt-"


def new_secret(prefix: str = KEY_PREFIX) -> str:
    return prefix + secrets.token_urlsafe(32)


def digest_of(secret: str) -> bytes:
    # A header that is not UTF-8 arrives with lone surrogates in it.
    return hashlib.sha256(secret.encode("utf-8", "surrogatepass")).digest()


def prefix_of(secret: str) -> str:
    """Returns enough of a secret for its holder to recognise it."""
    # A secret chosen elsewhere may be too short to give any of it away.
    return secret[:7] if len(secret) >= 32 and secret.isprintable() else ""
