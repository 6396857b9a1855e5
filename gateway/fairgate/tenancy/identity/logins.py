"""The state of a sign-in between its start and the provider's answer.

Starting one stores nothing. The browser keeps a secret in a cookie, and the state, the nonce and
the PKCE verifier are all derived from it, so any replica can finish what another began.

This is apart from `oidc_client` so that the sign-in routes, which every gateway has, do not import
joserfc.
"""

import hmac
import re
import secrets
from base64 import urlsafe_b64encode
from hashlib import sha256
from time import time

from msgspec import Struct

from fairgate.infra.store import Database
from fairgate.tenancy.credentials import digest_of
from fairgate.tenancy.rows import now_ms

LOGIN_SECONDS = 600
LANDINGS = {"session": "/admin/session", "ui": "/ui/"}
AGAIN = "Start again at /admin/login."

_STATE = re.compile(rf"(([0-9]{{1,12}})\.({'|'.join(LANDINGS)})\.[0-9a-f]{{32}})\.([A-Za-z0-9_-]+)")
_SECRET = re.compile(r"[A-Za-z0-9_-]{43}")
# Replicas' clocks differ.
_SLACK_SECONDS = 60


class Login(Struct, frozen=True):
    """A sign-in in progress. `secret` is the cookie, and `ends` is in Unix seconds."""

    secret: str
    stem: str
    ends: int
    landing: str

    @property
    def state(self) -> str:
        return f"{self.stem}.{self.derive('state')}"

    @property
    def challenge(self) -> str:
        return _text(sha256(self.derive("verifier").encode()).digest())

    def derive(self, what: str) -> str:
        return _text(hmac.digest(self.secret.encode(), f"{what} {self.stem}".encode(), "sha256"))


def begin(cookie: str, landing: str) -> Login:
    """Starts a sign-in. A browser keeps its secret, so that its tabs can sign in side by side."""
    secret = cookie if _SECRET.fullmatch(cookie) else secrets.token_urlsafe(32)
    ends = int(time()) + LOGIN_SECONDS
    return Login(secret, f"{ends}.{landing}.{secrets.token_hex(16)}", ends, landing)


def resume(cookie: str, state: str) -> Login | None:
    """Rebuilds a sign-in from its state. None unless this browser began it, and recently."""
    parts = _STATE.fullmatch(state)
    if not parts or not _SECRET.fullmatch(cookie):
        return None
    login = Login(cookie, parts[1], int(parts[2]), parts[3])
    in_time = 0 < login.ends - time() <= LOGIN_SECONDS + _SLACK_SECONDS
    return login if in_time and hmac.compare_digest(login.state, state) else None


async def mark_used(db: Database, login: Login) -> bool:
    """Records that a sign-in's state has been used. False if it was used before."""
    async with db.transaction() as store:
        await store.execute("DELETE FROM used_states WHERE expires_ms < $1", now_ms())
        rows = await store.fetch(
            "INSERT INTO used_states (sha256, expires_ms) VALUES ($1, $2)"
            " ON CONFLICT DO NOTHING RETURNING 1",
            digest_of(login.state).hex(),
            (login.ends + _SLACK_SECONDS) * 1000,
        )
    return bool(rows)


def _text(raw: bytes) -> str:
    return urlsafe_b64encode(raw).decode().rstrip("=")
