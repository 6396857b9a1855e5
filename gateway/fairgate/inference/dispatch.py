"""Getting a request served: take a grant, call, and try again until the client has content."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from time import monotonic

from msgspec.structs import replace

from fairgate.admission.leases import Admission, Lease, Permit
from fairgate.admission.refusals import no_upstream
from fairgate.fairshare.messages import Ask, Grant
from fairgate.inference.asks import make_ask
from fairgate.inference.attempt import Attempt
from fairgate.inference.chain import add_stages
from fairgate.inference.flight import Flight
from fairgate.inference.instruments import Instruments
from fairgate.inference.site import Site
from fairgate.upstreams.upstream import Upstream
from fairgate.wire.endpoints import Endpoint
from fairgate.wire.faults import Blame, Fault, reclaimed
from fairgate.wire.json import Object

MAX_REQUEUES = 3
SAME_UPSTREAM_PAUSE = 0.05
_USAGE = {"include_usage": True}
_RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}

log = logging.getLogger("fairgate")


class Dispatcher:
    def __init__(
        self, site: Callable[[], Site], admission: Admission, instruments: Instruments
    ) -> None:
        self._site = site
        self._admission = admission
        self._instruments = instruments

    async def run(self, flight: Flight, permit: Permit) -> None:
        """Returns when the client has its whole answer; raises `ApiError` if it will not."""
        ask = make_ask(flight)
        for requeues in range(MAX_REQUEUES + 1):
            lease = await self._admit(flight, permit, ask)
            fault = await self._try_upstreams(flight, lease)
            if fault is None:
                return
            if fault.blame is not Blame.RECLAIMED:
                break
            unnoticed = not flight.reply.has_content and requeues < MAX_REQUEUES
            outcome = "requeued" if unnoticed else "failed"
            self._instruments.reclaims[flight.model.pool, flight.caller.org, outcome] += 1
            if not unnoticed:
                break
            lease.release(0)
            ask = replace(ask, resumed=True)
        assert fault is not None
        raise fault.error

    async def _admit(self, flight: Flight, permit: Permit, ask: Ask) -> Lease:
        pool = flight.pool
        lease = flight.lease = await permit.acquire(pool, ask)
        flight.waited += lease.grant.waited
        flight.reply.on_content = lease.answering
        if pool is not None:
            self._instruments.queue_wait.observe((pool, flight.caller.org), lease.grant.waited)
        return lease

    async def _try_upstreams(self, flight: Flight, lease: Lease) -> Fault | None:
        tried: list[str] = []
        while not lease.revoked:
            attempt = self._start(flight, lease.grant)
            lease.on_revoke = partial(_reclaim, attempt, flight.endpoint)
            fault = await attempt.outcome
            if fault is None:
                return await _drain(flight, lease, attempt) if attempt.guard else attempt.refusal
            if fault.blame in (Blame.REQUEST, Blame.RECLAIMED):
                return fault
            if fault.blame is Blame.UPSTREAM:
                self._cool(attempt.upstream, fault, flight)
            tried.append(lease.grant.engine)
            if flight.reply.has_content or len(tried) > self._site().config.retries:
                return fault
            self._instruments.retries[flight.model.name, attempt.upstream.name] += 1
            await lease.move(tried)
            if lease.grant.engine in tried:
                await asyncio.sleep(SAME_UPSTREAM_PAUSE * len(tried))
        return reclaimed(flight.endpoint.overload_status)

    def _start(self, flight: Flight, grant: Grant) -> Attempt:
        # The latest catalogue: upstreams may have come and gone while the request waited.
        model = self._site().catalog.models.get(flight.model.name)
        if model is None or grant.engine not in model.route:
            raise no_upstream()
        call, reply, upstream = flight.call, flight.reply, model.route[grant.engine]
        priority = grant.priority if flight.endpoint.usage and upstream.is_vllm else None
        body = call.body(_own_fields(flight, upstream, priority))
        size = len(body[0]) + len(body[1])
        head = upstream.head(flight.endpoint.path, size, reply.request_id, priority)
        attempt = Attempt(flight.endpoint, call, upstream, reply, flight.max_response_bytes)
        if flight.screening or reply.transcript is not None:
            add_stages(flight, attempt)
        attempt.start([head, *body])
        # The rest happens while the upstream works.
        if flight.attempt is None:
            overhead = attempt.started_at - flight.received_at - flight.waited
            self._instruments.overhead.observe((), overhead)
        flight.attempt = attempt
        reply.name_grant(grant, flight.waited)
        if not upstream.is_vllm:
            reply.name_dropped([*call.dropped, *call.extras])
        return attempt

    def _cool(self, upstream: Upstream, fault: Fault, flight: Flight) -> None:
        server, now, cooldown = upstream.server, monotonic(), self._site().config.health.cooldown
        self._admission.cool(server.engine, cooldown)
        if server.quiet_until <= now:
            log.warning("%s on %s: %s", flight.reply.request_id, upstream.name, fault)
            server.quiet_until = now + cooldown


async def _drain(flight: Flight, lease: Lease, attempt: Attempt) -> Fault | None:
    """The engine is done, so its slot does not wait for the guardrails."""
    assert attempt.guard is not None
    flight.reply.on_content = None
    lease.release(flight.used()[2])
    await attempt.guard.drained()
    return attempt.refusal


def _reclaim(attempt: Attempt, endpoint: Endpoint) -> None:
    attempt.fail(reclaimed(endpoint.overload_status))


def _own_fields(flight: Flight, upstream: Upstream, priority: int | None) -> Object:
    """The part of the body that the gateway decides, or that depends on the upstream."""
    call = flight.call
    fields = {**call.opted_in, "model": upstream.model}
    if call.stream and flight.endpoint.usage_on_request:
        fields["stream_options"] = _RUNNING_USAGE if upstream.is_vllm else _USAGE
    if not upstream.is_vllm:
        return fields
    fields = call.extras | fields
    if priority is not None:
        # Embeddings read only the body, Messages only the header: both are always sent.
        fields["priority"] = priority
        if flight.scope.salt is not None:
            fields["cache_salt"] = flight.scope.salt
    return fields
