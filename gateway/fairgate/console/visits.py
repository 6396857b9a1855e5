"""What a page is given: the request, and for a signed-in person a way to the admin API."""

from dataclasses import dataclass
from typing import Any

from sanic import HTTPResponse, Request

from fairgate.admin.desk import Desk
from fairgate.console import notices
from fairgate.console.forms import Form, Values, explain
from fairgate.console.navigation import sections_for
from fairgate.console.notices import Notice
from fairgate.console.rendering import html, link, redirect
from fairgate.identity.sessions import BrowserSession, Sessions
from fairgate.tenancy.access import Permission, Principal, Scope
from fairgate.wire.errors import ApiError

PAGE_SIZE = 50

_TITLES = {401: "Signed out", 403: "Not allowed", 404: "Not found", 503: "Not available just now"}


@dataclass
class Arrival:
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
class Visit(Arrival):
    desk: Desk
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
        notice = notices.read(self.request, self.session, self.path)
        if self.error and status == 200:
            status = self.error.status
        shared = {"at": self, "nav": sections_for(self.me), "notice": notice}
        response = html(template, status, shared | values)
        if notice:
            response.headers.add("set-cookie", notices.clear(self.request, self.session))
        return response

    def show(self, form: Form) -> HTTPResponse:
        return self.render("form.html", form=form)

    def done(self, path: str, text: str, secret: str = "") -> HTTPResponse:
        """Ends a POST: `path` shows the text, and the secret, once."""
        response = redirect(path)
        cookie = notices.write(self.request, self.session, Notice(path, text, secret))
        response.headers.add("set-cookie", cookie)
        return response
