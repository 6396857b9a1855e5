"""The health of the sidecars that the configuration needs."""

from msgspec import Struct

from fairgate.admin.backend import Backend
from fairgate.admin.calls import AdminCall
from fairgate.admin.desk import Desk
from fairgate.sidecars.fleet import Sidecars
from fairgate.tenancy.access import Permission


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


def add_sidecar_routes(desk: Desk, backend: Backend, sidecars: Sidecars) -> None:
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
