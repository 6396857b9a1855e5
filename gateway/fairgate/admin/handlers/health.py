"""Seeing upstreams, and taking one out of service without cutting its requests.

The health of the sidecars that the configuration needs.
"""

from msgspec import Struct

from fairgate.admin.calls import AdminCall, Backend
from fairgate.admin.router import AdminRouter
from fairgate.infra.sidecars.fleet import Sidecars
from fairgate.proxy.upstreams.roster import UpstreamState
from fairgate.records.audit.changes import change
from fairgate.tenancy.access import Permission
from fairgate.wire.errors import ApiError, quoted


class OfModel(Struct, frozen=True):
    model: str | None = None


class Upstreams(Struct):
    upstreams: list[UpstreamState]


def add_upstream_routes(desk: AdminRouter, backend: Backend) -> None:
    def named(name: str, model: str | None) -> list[UpstreamState]:
        states = backend.upstreams.states()
        return [each for each in states if each.name == name and model in (None, each.model)]

    async def set_draining(call: AdminCall, name: str, model: str | None, wish: bool) -> Upstreams:
        if not (found := named(name, model)):
            raise ApiError(404, "upstream_not_found", f"There is no upstream {quoted(name)}.")
        action = "upstream.drained" if wish else "upstream.resumed"
        async with change(backend.db, actor=call.actor, action=action, target=name) as made:
            made.before = {each.model: each.draining for each in found}
            made.after = {each.model: wish for each in found}
        backend.upstreams.drain(name, model, draining=wish)
        return Upstreams(named(name, model))

    @desk.route("GET /admin/upstreams", Permission.READ_GATEWAY)
    async def list_upstreams(call: AdminCall) -> Upstreams:
        """Lists each model's upstreams with their health and load."""
        return Upstreams(backend.upstreams.states())

    @desk.route("PUT /admin/upstreams/{name}/drain", Permission.WRITE_GATEWAY)
    async def drain_upstream(call: AdminCall, name: str, query: OfModel) -> Upstreams:
        """Sends its server no new request, until it is resumed or the gateway restarts."""
        return await set_draining(call, name, query.model, True)

    @desk.route("DELETE /admin/upstreams/{name}/drain", Permission.WRITE_GATEWAY)
    async def resume_upstream(call: AdminCall, name: str, query: OfModel) -> Upstreams:
        """Puts a drained upstream back in service."""
        return await set_draining(call, name, query.model, False)


class InstanceState(Struct):
    url: str
    healthy: bool
    inflight: int


class SidecarState(Struct):
    """A child process that is down has no instance until it has started again."""

    name: str
    expected: int
    instances: list[InstanceState]


class SidecarStates(Struct):
    sidecars: list[SidecarState]


def add_sidecar_routes(desk: AdminRouter, backend: Backend, sidecars: Sidecars) -> None:
    @desk.route("GET /admin/sidecars", Permission.READ_GATEWAY)
    async def list_sidecars(call: AdminCall) -> SidecarStates:
        """Lists the sidecars in use, with each instance's health and load."""
        return SidecarStates(
            [
                SidecarState(
                    name,
                    len(block.urls) or block.processes or 1,
                    [
                        InstanceState(i.url, i.healthy, i.in_flight)
                        for i in sidecars[name].instances
                    ],
                )
                for name, block in sorted(backend.config().sidecars_needed().items())
            ]
        )
