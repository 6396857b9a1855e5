"""A message for the page after a redirect, which any replica may serve.

It can hold a new key's secret, so it travels in a cookie that is sealed to the session and lasts a
minute. The page that shows it removes the cookie.
"""

import hmac
import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from time import time

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from sanic import Request

from fairgate.tenancy.identity.browsers import cookie_header, read_cookie
from fairgate.tenancy.identity.sessions import BrowserSession

SECONDS = 60
MAX_TEXT_BYTES = 2500

_COOKIE = "notice"


class Notice(msgspec.Struct, array_like=True):
    path: str
    text: str
    secret: str = ""
    made: float = msgspec.field(default_factory=time)


def write(request: Request, session: BrowserSession, notice: Notice) -> str:
    """Returns the Set-Cookie header that carries the notice."""
    nonce = os.urandom(12)
    sealed = nonce + _cipher(session).encrypt(nonce, msgspec.msgpack.encode(notice), None)
    value = urlsafe_b64encode(sealed).decode().rstrip("=")
    return cookie_header(request, _COOKIE, value, SECONDS, session.origin)


def read(request: Request, session: BrowserSession, path: str) -> Notice | None:
    """Returns the notice if it is for `path`, so that another tab's page leaves it alone."""
    if request.method != "GET" or not (value := read_cookie(request, _COOKIE)):
        return None
    try:
        sealed = urlsafe_b64decode(value + "==")
        packed = _cipher(session).decrypt(sealed[:12], sealed[12:], None)
        notice = msgspec.msgpack.decode(packed, type=Notice)
    except (ValueError, InvalidTag):
        return None
    return notice if notice.path == path and time() < notice.made + SECONDS else None


def clear(request: Request, session: BrowserSession) -> str:
    return cookie_header(request, _COOKIE, "", 0, session.origin)


def _cipher(session: BrowserSession) -> AESGCM:
    # The token is derived from the session's cookie, and is not in the store.
    return AESGCM(hmac.digest(session.csrf_token.encode(), b"notice", "sha256"))
