"""Reading and verifying the audit log."""

from datetime import timedelta
from typing import get_args

import msgspec
from sanic import HTTPResponse

from fairgate.admin.console import notices
from fairgate.admin.console.context import PAGE_SIZE, PageContext
from fairgate.admin.console.forms import Field, options
from fairgate.admin.console.pages.choices import require
from fairgate.admin.console.routing import page, shows_form, takes_form
from fairgate.records.audit.verify.verdict import Report
from fairgate.wire.admin.reports import LIST_AUDIT, VERIFY_AUDIT, AuditKind
from fairgate.wire.errors import ApiError

_FILTERS = [
    Field("kind", "Kind", "select", choices=options(get_args(AuditKind), "All kinds")),
    Field("action", "Action", hint="key.created"),
    Field("actor", "Who", hint="Name or id"),
    Field("target", "Target", hint="Any part of it"),
    Field("since", "From", "date"),
    Field("until", "Through", "date"),
]


@page("GET /ui/audit")
async def list_entries(ctx: PageContext) -> HTTPResponse:
    query, entries = ctx.query, []
    try:
        since, until = query.day("since"), query.day("until")
        entries = await ctx.call(
            LIST_AUDIT,
            order="desc",
            limit=PAGE_SIZE + 1,
            since=since and f"{since}T00:00:00Z",
            until=until and f"{until + timedelta(days=1)}T00:00:00Z",
            **query.texts("kind", "action", "actor", "target"),
            **{"from": query.text("after")},
        )
    except ApiError as error:
        if error.status != 400:
            raise
        ctx.error = error
    older = entries[PAGE_SIZE].seq if len(entries) > PAGE_SIZE else None
    return ctx.render("audit.html", entries=entries[:PAGE_SIZE], older=older, filters=_FILTERS)


@shows_form(VERIFY_AUDIT)
async def show_verdict(ctx: PageContext) -> HTTPResponse:
    require(ctx, "READ_GATEWAY")
    notice = notices.read(ctx.request, ctx.session, ctx.path)
    report = msgspec.json.decode(notice.text, type=Report) if notice else None
    return ctx.render("verdict.html", report=report, notice=None)


@takes_form(VERIFY_AUDIT)
async def verify(ctx: PageContext) -> HTTPResponse:
    report: Report = await ctx.call(VERIFY_AUDIT)
    # The verdict travels in a cookie, and browsers drop one above 4 KiB.
    text = msgspec.json.encode(report).decode()
    if len(text.encode()) > notices.MAX_TEXT_BYTES:
        return ctx.render("verdict.html", report=report)
    return ctx.done(ctx.path, text)
