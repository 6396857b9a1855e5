"""Serves the console: finds a request's page and session, and guards every form."""

import re

from sanic import HTTPResponse, Request

import fairgate.admin.console.pages  # noqa: F401  (fills the table of pages)
from fairgate.admin.console.context import PageContext, PageRequest
from fairgate.admin.console.forms import Values, read_form, read_query
from fairgate.admin.console.rendering import compile_templates, redirect
from fairgate.admin.console.routing import find_page
from fairgate.admin.router import AdminRouter, as_refusal
from fairgate.infra.web.incoming import leave_body_unsent
from fairgate.records.audit.log import AuditLog
from fairgate.tenancy.identity.sessions import BrowserSession, Sessions, auth_event
from fairgate.wire.errors import ApiError

_PORT = re.compile(r":\d+$")
_SIGNED_OUT = "Your session has ended, so nothing was changed. Sign in again."


class Console:
    """Serves everything under /ui."""

    def __init__(
        self, router: AdminRouter, sessions: Sessions, audit: AuditLog, client_url: str | None
    ) -> None:
        """`client_url` is where inference is served, if elsewhere. `{host}` is the browser's."""
        self._client_url = client_url
        self._router = router
        self._sessions = sessions
        self._audit = audit
        compile_templates()

    async def serve(self, request: Request) -> HTTPResponse:
        path = "/ui/" if request.path.rstrip("/") == "/ui" else request.path.rstrip("/")
        ctx = PageRequest(request, path, self._sessions, Values())
        try:
            page, parts = find_page(request.method, path)
            ctx.query = read_query(request)
            if page.public:
                return await page.handler(ctx, **parts)
            if page.method == "GET":
                if (session := await self._sessions.find(request)) is None:
                    return redirect(ctx.sign_in_url)
                ctx = self._context(ctx, session, None)
                return await page.handler(ctx, **parts)
            ctx = self._context(ctx, *await self._accept_form(request))
            return await self._submit(ctx, parts)
        except Exception as failure:
            leave_body_unsent(request)
            return ctx.refuse(as_refusal(failure))

    def _context(
        self, ctx: PageRequest, session: BrowserSession, form: Values | None
    ) -> PageContext:
        api_url = session.origin
        if self._client_url:
            api_url = self._client_url.format(host=_PORT.sub("", api_url.partition("//")[2]))
        return PageContext(
            ctx.request, ctx.path, ctx.sessions, ctx.query, self._router, session, api_url, form
        )

    async def _accept_form(self, request: Request) -> tuple[BrowserSession, Values]:
        if await self._sessions.find(request):
            form = await read_form(request)
            # A body can be held back for a minute, and the session may have ended since.
            if session := await self._sessions.find(request):
                try:
                    session.check(request, form.text("csrf"))
                except ApiError as error:
                    actor, detail = session.principal.id, {"error": error.code}
                    self._audit.note(auth_event(request, "form_refused", actor, detail, 403))
                    raise
                return session, form
        raise ApiError(401, "signed_out", _SIGNED_OUT)

    @staticmethod
    async def _submit(ctx: PageContext, parts: dict[str, str]) -> HTTPResponse:
        """A refused form is shown again, with what was entered."""
        action, _ = find_page("POST", ctx.path)
        try:
            return await action.handler(ctx, **parts)
        except ApiError as error:
            ctx.error = error
        form, _ = find_page("GET", ctx.path)
        return await form.handler(ctx, **parts)
