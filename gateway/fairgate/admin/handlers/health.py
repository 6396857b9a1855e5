"""Handlers for the health of upstreams, sidecars and accounting, and for draining an upstream."""

from msgspec import Struct

from fairgate.admin.calls import AdminCall, Backend
from fairgate.admin.router import AdminRouter
from fairgate.infra.sidecars.fleet import Sidecars
from fairgate.proxy.upstreams.roster import UpstreamState
from fairgate.records.accounting.faults import DESCRIPTIONS, Cause
from fairgate.records.audit.changes import change
from fairgate.wire.admin.gateway import (
    DRAIN_UPSTREAM,
    GET_ACCOUNTING,
    LIST_SIDECARS,
    LIST_UPSTREAMS,
    RESUME_UPSTREAM,
    UpstreamChoice,
)
from fairgate.wire.errors import ApiError, quoted


class Upstreams(Struct):
    upstreams: list[UpstreamState]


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


class AccountingState(Struct):
    """`cause` and `reason` are null while usage can be recorded."""

    cause: Cause | None
    reason: str | None
    refusing: bool
    waiting: int  # records that are not yet in the store


def add_accounting_routes(router: AdminRouter, backend: Backend) -> None:
    @router.handles(GET_ACCOUNTING)
    async def get_accounting(call: AdminCall) -> AccountingState:
        ledger = backend.ledger
        cause = ledger.fault()
        reason = DESCRIPTIONS[cause] if cause else None
        return AccountingState(cause, reason, not ledger.accepting, ledger.stats().queued)


def add_upstream_routes(router: AdminRouter, backend: Backend) -> None:
    def named(name: str, model: str | None) -> list[UpstreamState]:
        states = backend.upstreams.states()
        return [each for each in states if each.name == name and model in (None, each.model)]

    async def set_draining(call: AdminCall, name: str, model: str | None, drain: bool) -> Upstreams:
        if not (found := named(name, model)):
            raise ApiError(404, "upstream_not_found", f"There is no upstream {quoted(name)}.")
        action = "upstream.drained" if drain else "upstream.resumed"
        async with change(backend.db, actor=call.actor, action=action, target=name) as made:
            made.before = {each.model: each.draining for each in found}
            made.after = {each.model: drain for each in found}
        backend.upstreams.drain(name, model, draining=drain)
        return Upstreams(named(name, model))

    @router.handles(LIST_UPSTREAMS)
    async def list_upstreams(call: AdminCall) -> Upstreams:
        return Upstreams(backend.upstreams.states())

    @router.handles(DRAIN_UPSTREAM)
    async def drain_upstream(call: AdminCall, name: str, query: UpstreamChoice) -> Upstreams:
        return await set_draining(call, name, query.model, True)

    @router.handles(RESUME_UPSTREAM)
    async def resume_upstream(call: AdminCall, name: str, query: UpstreamChoice) -> Upstreams:
        return await set_draining(call, name, query.model, False)


def add_sidecar_routes(router: AdminRouter, backend: Backend, sidecars: Sidecars) -> None:
    @router.handles(LIST_SIDECARS)
    async def list_sidecars(call: AdminCall) -> SidecarStates:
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
