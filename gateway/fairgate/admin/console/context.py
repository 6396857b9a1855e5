"""What a page is given: the request, and for a signed-in person a way to the admin API.

A message for the page after a redirect, which any replica may serve.

It can hold a new key's secret, so it travels in a cookie that is sealed to the session and lasts a
minute. The page that shows it removes the cookie.
"""

import hmac
import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from dataclasses import dataclass
from time import time
from typing import Any

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from sanic import HTTPResponse, Request

from fairgate.admin.console.forms import Form, Values, explain
from fairgate.admin.console.rendering import html, link, redirect
from fairgate.admin.console.routing import sections_for
from fairgate.admin.router import AdminRouter
from fairgate.tenancy.access import Permission, Principal, Scope
from fairgate.tenancy.identity.browsers import cookie_header, read_cookie
from fairgate.tenancy.identity.sessions import BrowserSession, Sessions
from fairgate.wire.errors import ApiError

SECONDS = 60
MAX_TEXT_BYTES = 2500

_COOKIE = "notice"


class Notice(msgspec.Struct, array_like=True):
    path: str
    text: str
    secret: str = ""
    made: float = msgspec.field(default_factory=time)


def write(request: Request, session: BrowserSession, notice: Notice) -> str:
    nonce = os.urandom(12)
    sealed = nonce + _cipher(session).encrypt(nonce, msgspec.msgpack.encode(notice), None)
    value = urlsafe_b64encode(sealed).decode().rstrip("=")
    return cookie_header(request, _COOKIE, value, SECONDS, session.origin)


def read(request: Request, session: BrowserSession, path: str) -> Notice | None:
    """Another tab's page leaves it alone."""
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


PAGE_SIZE = 50

_TITLES = {401: "Signed out", 403: "Not allowed", 404: "Not found", 503: "Not available just now"}


@dataclass
class PageRequest:
    request: Request
    path: str
    sessions: Sessions
    query: Values

    @property
    def sign_in_url(self) -> str:
        return "/admin/login?next=ui" if self.sessions.sign_on else "/ui/signin"

    def render(self, template: str, status: int = 200, /, **values: object) -> HTTPResponse:
        return html(template, status, {"at": self, "nav": None} | values)

    def refuse(self, error: ApiError) -> HTTPResponse:
        title = _TITLES.get(error.status, "That did not work")
        shown = {"title": title, "message": explain(error), "status": error.status}
        response = self.render("refusal.html", error.status, **shown)
        response.headers.update(error.headers)
        return response


@dataclass
class PageContext(PageRequest):
    desk: AdminRouter
    session: BrowserSession
    api_url: str  # for the set-up of a client
    sent: Values | None = None  # the form, in a POST
    error: ApiError | None = None  # why the form or the filter was refused

    @property
    def me(self) -> Principal:
        return self.session.principal

    @property
    def form(self) -> Values:
        return self.query if self.sent is None else self.sent

    @property
    def window(self) -> dict[str, Any]:
        return {"after": self.query.text("after"), "limit": PAGE_SIZE}

    def may(self, permission: str, scope: Scope | None = None) -> bool:
        """Only for choosing what to offer. Without a scope: whether any role has it."""
        needs = Permission[permission]
        return self.me.may(needs, scope) if scope else bool(self.me.roles_with(needs))

    async def ask(self, line: str, /, **given: object) -> Any:
        """Calls a route such as "GET /keys". An empty text counts as absent, as in a query."""
        line = line.replace(" ", " /admin", 1)
        fields = {name: value for name, value in given.items() if value not in ("", None)}
        parts = {name: value or "" for name, value in given.items() if f"{{{name}}}" in line}
        return await self.desk.call(self.request, self.me, line, fields | parts)

    def here(self, **changes: object) -> str:
        """This page's address with some parameters changed."""
        return link(self.path, **{name: self.query.text(name) for name in self.query} | changes)

    def render(self, template: str, status: int = 200, /, **values: object) -> HTTPResponse:
        notice = read(self.request, self.session, self.path)
        if self.error and status == 200:
            status = self.error.status
        shared = {"at": self, "nav": sections_for(self.me), "notice": notice}
        response = html(template, status, shared | values)
        if notice:
            response.headers.add("set-cookie", clear(self.request, self.session))
        return response

    def show(self, form: Form) -> HTTPResponse:
        return self.render("form.html", form=form)

    def done(self, path: str, text: str, secret: str = "") -> HTTPResponse:
        """Ends a POST: `path` shows the text, and the secret, once."""
        response = redirect(path)
        cookie = write(self.request, self.session, Notice(path, text, secret))
        response.headers.add("set-cookie", cookie)
        return response
