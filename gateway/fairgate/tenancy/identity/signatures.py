"""Checks a JSON Web Token's signature and claims. No I/O."""

import warnings
from contextlib import suppress
from time import time
from typing import Annotated, Any

import msgspec
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import Key, RSAKey, import_key
from msgspec import Meta, Struct

from fairgate.infra.store import storable

MAX_KEYS = 100
MIN_RSA_BITS = 2048

# Neither "none" nor HMAC, with which the provider's public key would do as the secret.
_KEY_TYPES = {
    **{f"{family}{bits}": "RSA" for family in ("RS", "PS") for bits in (256, 384, 512)},
    **{f"ES{bits}": "EC" for bits in (256, 384, 512)},
    "EdDSA": "OKP",
    "Ed25519": "OKP",
}
_REGISTRY = jws.JWSRegistry(algorithms=_KEY_TYPES, strict_check_header=False)
_REGISTRY.max_header_length = 8192
_REGISTRY.max_signature_length = 2048
# What joserfc lets through on malformed input, beside its own errors.
_MALFORMED = (JoseError, ValueError, TypeError, KeyError, AttributeError, RecursionError)

_Moment = Annotated[float, Meta(ge=0, le=253_402_300_799)]  # up to the year 9999


class Refused(Exception):
    """A token is not accepted. The reason is for the log, and holds nothing of the token."""


class UnknownKey(Refused):
    """No known key signed the token, so fetching the key set again may help."""


class _Registered(Struct):
    iss: str
    sub: Annotated[str, Meta(min_length=1, max_length=255)]
    aud: str | list[str]
    exp: _Moment
    nbf: _Moment = 0
    iat: _Moment = 0


class Claims(Struct, frozen=True):
    """The claims of a token that has been verified."""

    issuer: str
    subject: str
    deadline: float  # `exp`, with the skew
    values: dict[str, Any]

    def holds(self, claim: str, value: str) -> bool:
        """Whether the claim equals `value`, or is a list that holds it."""
        found = self.get(claim)
        return value in found if isinstance(found, list) else value == found

    def get(self, claim: str) -> object:
        """Reads a claim. A dotted name that is no claim is a path, as in `realm_access.roles`."""
        if claim in self.values:
            return self.values[claim]
        found: object = self.values
        for part in claim.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        return found

    def name(self, claim: str) -> str:
        """The person's name: `claim`, else a verified e-mail address, else the subject.

        An address that is not verified is never used, in whichever claim it stands.
        """
        email, verified = self.get("email"), self.get("email_verified")
        name = self.get(claim)
        if verified in (True, "true"):
            name = name or email
        elif claim == "email" or (verified is not None and _alike(name, email)):
            name = None
        return name if isinstance(name, str) and name and storable(name) else self.subject


class _KeySet(Struct):
    keys: list[dict[str, Any]]


class KeyRing:
    """A provider's signing keys, from its JWKS document."""

    def __init__(self, document: bytes) -> None:
        """Skips the keys that it cannot use, and raises ValueError if that leaves none."""
        self._keys: list[Key] = []
        for entry in msgspec.json.decode(document, type=_KeySet).keys[:MAX_KEYS]:
            with suppress(*_MALFORMED), warnings.catch_warnings(action="ignore"):
                if entry.get("kty") in _KEY_TYPES.values() and entry.get("use", "sig") == "sig":
                    key = import_key(entry)
                    if not isinstance(key, RSAKey) or key.public_key.key_size >= MIN_RSA_BITS:
                        self._keys.append(key)
        if not self._keys:
            raise ValueError("its key set holds no usable signing key")

    def open(self, token: str, kind: str | None) -> dict[str, Any]:
        """The claims, if one of the keys signed them. `kind` is the `typ` that is required."""
        try:
            signed = jws.extract_compact(token.encode(), registry=_REGISTRY)
            header = signed.headers()
            if header["alg"] not in _KEY_TYPES or "crit" in header:
                raise Refused("its algorithm is not accepted")
            if kind and _media_type(header.get("typ", "")) != _media_type(kind):
                raise Refused("it is of the wrong type")
            if not any(_signed_by(signed, key) for key in self._candidates(header)):
                raise (Refused if "kid" in header else UnknownKey)("its signature is wrong")
            return msgspec.json.decode(signed.payload, type=dict[str, Any])
        except _MALFORMED:
            raise Refused("it is malformed") from None

    def _candidates(self, header: dict[str, Any]) -> list[Key]:
        keys = [key for key in self._keys if header.get("kid") in (None, key.kid)]
        if not keys:
            raise UnknownKey("its key is unknown")
        return [key for key in keys if key.key_type == _KEY_TYPES[header["alg"]]]


def check_claims(values: dict[str, Any], issuer: str, audiences: set[str], skew: float) -> Claims:
    """Checks the issuer, audience, times and subject, or raises `Refused`."""
    try:
        claims = msgspec.convert(values, _Registered)
    except msgspec.ValidationError as error:
        raise Refused(f"its claims are malformed: {error}") from None
    now = time()
    if claims.iss != issuer:
        raise Refused("it has the wrong issuer")
    if audiences.isdisjoint([claims.aud] if isinstance(claims.aud, str) else claims.aud):
        raise Refused("it has the wrong audience")
    if claims.exp + skew <= now:
        raise Refused("it has expired")
    if max(claims.nbf, claims.iat) - skew > now:
        raise Refused("it is not valid yet")
    if not storable(claims.sub):
        raise Refused("its subject is not text")
    return Claims(issuer, claims.sub, claims.exp + skew, values)


def _signed_by(signed: jws.CompactSignature, key: Key) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # "EdDSA" is deprecated, and in use
            return jws.validate_compact(signed, key, registry=_REGISTRY)
    except JoseError:
        return False


def _media_type(kind: str) -> str:
    return kind.lower().removeprefix("application/")


def _alike(one: object, other: object) -> bool:
    return isinstance(one, str) and isinstance(other, str) and one.lower() == other.lower()
