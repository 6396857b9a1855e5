"""The gateway as it runs now: fair share, upstreams and sidecars."""

from sanic import HTTPResponse

from fairgate.admin.console.context import PageContext
from fairgate.admin.console.forms import Form
from fairgate.admin.console.pages.choices import require
from fairgate.admin.console.routing import page
from fairgate.wire.errors import ApiError, quoted

_HEALTH = "/ui/health"


@page("GET /ui/fairshare")
async def fair_share(visit: PageContext) -> HTTPResponse:
    return visit.render("fairshare.html", pools=(await visit.ask("GET /fairshare")).pools)


@page("GET /ui/health")
async def health(visit: PageContext) -> HTTPResponse:
    upstreams = (await visit.ask("GET /upstreams")).upstreams
    sidecars = (await visit.ask("GET /sidecars")).sidecars
    return visit.render("health.html", upstreams=upstreams, sidecars=sidecars)


@page("GET /ui/health/drain")
async def drain_form(visit: PageContext) -> HTTPResponse:
    lead = "Its server finishes what it has, and gets no new request until it is resumed."
    facts = await _facts(visit)
    return visit.show(Form("Drain this upstream?", lead, "Drain", _HEALTH, (), facts, True))


@page("POST /ui/health/drain")
async def drain(visit: PageContext) -> HTTPResponse:
    await visit.ask("PUT /upstreams/{name}/drain", **visit.query.texts("name", "model"))
    return visit.done(_HEALTH, f"{visit.query.text('name')} is draining.")


@page("GET /ui/health/resume")
async def resume_form(visit: PageContext) -> HTTPResponse:
    lead, facts = "It gets requests again while it is healthy.", await _facts(visit)
    return visit.show(Form("Resume this upstream?", lead, "Resume", _HEALTH, (), facts))


@page("POST /ui/health/resume")
async def resume(visit: PageContext) -> HTTPResponse:
    await visit.ask("DELETE /upstreams/{name}/drain", **visit.query.texts("name", "model"))
    return visit.done(_HEALTH, f"{visit.query.text('name')} is back in service.")


async def _facts(visit: PageContext) -> dict[str, str]:
    require(visit, "WRITE_GATEWAY")
    name, model = visit.query.texts("name", "model").values()
    for each in (await visit.ask("GET /upstreams")).upstreams:
        if (each.name, each.model) == (name, model):
            return {"Upstream": name, "Model": model, "Address": each.url}
    raise ApiError(404, "upstream_not_found", f"There is no upstream {quoted(name)}.")
