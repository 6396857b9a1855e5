"""Signing in with a one-time link, signing out, and what needs no session."""

from contextlib import suppress

from sanic import HTTPResponse

from fairgate.admin.console.context import PageContext, PageRequest
from fairgate.admin.console.forms import Form, read_form
from fairgate.admin.console.rendering import asset, redirect
from fairgate.admin.console.routing import page
from fairgate.tenancy.identity.browsers import own_origin, refuse_other_sites
from fairgate.wire.errors import ApiError

_STYLE, _ICON = asset("console.css"), asset("icon.svg")


@page("GET /ui/console.css", public=True)
async def stylesheet(ctx: PageRequest) -> HTTPResponse:
    return HTTPResponse(_STYLE, content_type="text/css; charset=utf-8")


@page("GET /ui/icon.svg", public=True)
async def icon(ctx: PageRequest) -> HTTPResponse:
    return HTTPResponse(_ICON, content_type="image/svg+xml")


@page("GET /ui/signin", public=True)
async def sign_in_form(ctx: PageRequest) -> HTTPResponse:
    """Uses nothing up: chat and mail programs fetch a link to preview it."""
    return ctx.render("signin.html", ticket=ctx.query.text("ticket"), problem="")


@page("POST /ui/signin", public=True)
async def sign_in(ctx: PageRequest) -> HTTPResponse:
    try:
        refuse_other_sites(ctx.request, own_origin(ctx.request))
    except ApiError as error:
        # Over plain HTTP to another machine, a browser does not say where a form came from.
        problem = f"{error.message} The console needs HTTPS, unless it is on localhost."
        return ctx.render("signin.html", 403, ticket="", problem=problem)
    cookie = await ctx.sessions.redeem(ctx.request, (await read_form(ctx.request)).text("ticket"))
    if cookie is None:
        problem = "This link has been used or has expired."
        return ctx.render("signin.html", 403, ticket="", problem=problem)
    response = redirect("/ui/")
    response.headers.add("set-cookie", cookie)
    return response


@page("GET /ui/signout")
async def sign_out_form(ctx: PageContext) -> HTTPResponse:
    return ctx.show(Form("Sign out?", "Your keys go on working.", "Sign out", "/ui/"))


@page("POST /ui/signout")
async def sign_out(ctx: PageContext) -> HTTPResponse:
    response = redirect("/ui/signedout")
    response.headers.add("set-cookie", await ctx.sessions.end(ctx.request, ctx.session))
    return response


@page("GET /ui/signedout", public=True)
async def signed_out(ctx: PageRequest) -> HTTPResponse:
    """The provider's page is a link, as the policy lets no form redirect to another site."""
    provider = None
    if sign_on := ctx.sessions.sign_on:
        with suppress(ApiError):
            provider = await sign_on.end_session_url()
    return ctx.render("signedout.html", provider=provider)
