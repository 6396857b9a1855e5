"""Ed25519 keys as people keep them: PEM, or 32 bytes in Base64 or hexadecimal.

`cryptography` is imported where it is used, since a gateway without a key can start without it.
"""

import base64
import re

from fairgate.infra.config.local_secrets import SecretError, describe
from fairgate.infra.config.schema import SecretRef
from fairgate.infra.config.secrets import read_secret


class SigningKey:
    """An Ed25519 private key. `public` and signatures are in Base64."""

    def __init__(self, seed: bytes) -> None:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.public = _base64(self._key.public_key().public_bytes_raw())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SigningKey) and other.public == self.public

    def sign(self, message: bytes) -> str:
        return _base64(self._key.sign(message))

    def pem(self) -> str:
        from cryptography.hazmat.primitives import serialization as s

        pem = self._key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
        return pem.decode().strip()


def read_signing_key(ref: SecretRef) -> SigningKey:
    """Reads the key that a secret holds. May wait for Vault, and raises SecretError."""
    text = read_secret(ref)
    seed = _from_pem(text, private=True) if "-----" in text else _raw(text)
    if seed is None:
        raise SecretError(
            f"{describe(ref)} is not an Ed25519 private key without a passphrase;"
            " `fairgate audit keygen -o FILE` makes one"
        )
    return SigningKey(seed)


def parse_public_key(text: str) -> str | None:
    """The public key in Base64, as checkpoints name it, or None if `text` holds none."""
    raw = _from_pem(text, private=False) if "-----" in text else _raw(text.strip())
    return None if raw is None else _base64(raw)


def is_signed(public_key: str, message: bytes, signature: str) -> bool:
    """Whether `signature` is the key's signature of `message`. Both are in Base64."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        key = Ed25519PublicKey.from_public_bytes(base64.b64decode(public_key))
        key.verify(base64.b64decode(signature), message)
    except (InvalidSignature, ValueError):
        return False
    return True


def _raw(text: str) -> bytes | None:
    if re.fullmatch(r"[0-9A-Fa-f]{64}", text):
        return bytes.fromhex(text)
    if re.fullmatch(r"[A-Za-z0-9+/_-]{43}=?", text):
        return base64.urlsafe_b64decode(text[:43] + "=")
    return None


def _from_pem(text: str, *, private: bool) -> bytes | None:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ed25519

    try:
        if private:
            key = serialization.load_pem_private_key(text.encode(), None)
            return key.private_bytes_raw() if isinstance(key, ed25519.Ed25519PrivateKey) else None
        public = serialization.load_pem_public_key(text.encode())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
    return public.public_bytes_raw() if isinstance(public, ed25519.Ed25519PublicKey) else None


def _base64(raw: bytes) -> str:
    return base64.b64encode(raw).decode()
