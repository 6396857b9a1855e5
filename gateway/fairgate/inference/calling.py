"""Calling one model under one grant, again and elsewhere until the client has content."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from math import ceil, inf
from time import monotonic

from fairgate.admission.leases import Admission, Lease
from fairgate.admission.refusals import no_upstream
from fairgate.fairshare.messages import Grant
from fairgate.inference.attempt import Attempt
from fairgate.inference.chain import add_stages
from fairgate.inference.flight import Flight
from fairgate.inference.instruments import Instruments
from fairgate.inference.outbound import outbound
from fairgate.inference.retries import Retries
from fairgate.inference.site import Site
from fairgate.inference.tracing import trace_attempt
from fairgate.inference.translated import MarkingStage, TranslatedAttempt
from fairgate.upstreams.routing import Route
from fairgate.upstreams.track import TRIAL_SECONDS
from fairgate.upstreams.upstream import Upstream
from fairgate.wire.endpoints import MESSAGES, RESPONSES, Endpoint
from fairgate.wire.errors import ApiError, quoted
from fairgate.wire.faults import Blame, Fault, reclaimed

# The longest that a provider's hint keeps other requests away, and that a client is told to wait.
MAX_HINT_SECONDS = 60.0

log = logging.getLogger("fairgate")


class Calling:
    def __init__(
        self, site: Callable[[], Site], admission: Admission, instruments: Instruments
    ) -> None:
        self._site = site
        self._admission = admission
        self._instruments = instruments

    async def run(self, flight: Flight, lease: Lease, *, last: bool) -> Fault | None:
        """`last` says that no other model is left to fall back on."""
        retries = fault = failed = None
        while not lease.revoked:
            route = self._route(flight, lease.grant)
            upstream = route[lease.grant.engine]
            if upstream.track.shut and upstream.server.engine not in usable(route, last=last):
                upstream.track.skipped += 1
                if fault is not None:
                    return fault
                fault = all_shut(route)
            else:
                if failed is not None:
                    self._instruments.retries[flight.model.name, failed.name] += 1
                fault, failed = await self._call(flight, lease, upstream), upstream
                if fault is None or fault.is_final or flight.reply.has_content:
                    return fault
            retries = retries or Retries(self._site().config)
            if failed is not None:
                retries.note(lease.grant.engine, fault, monotonic())
            if not (best := retries.best(usable(route, last=last))):
                return fault
            await lease.move([engine for engine in route if engine not in best])
            if (ready := retries.ready(lease.grant.engine)) == inf:
                return fault
            if ready:
                await asyncio.sleep(ready - monotonic())
        return reclaimed(flight.endpoint.overload_status)

    def _route(self, flight: Flight, grant: Grant) -> Route:
        # The latest catalogue: upstreams may have come and gone while the request waited.
        model = self._site().catalog.models.get(flight.model.name)
        if model is None or grant.engine not in model.route:
            raise no_upstream()
        if model.hosted and not flight.model.hosted:
            raise no_upstream()  # the caller was let in when the model was on site
        return model.route

    async def _call(self, flight: Flight, lease: Lease, upstream: Upstream) -> Fault | None:
        track, attempt = upstream.track, self._start(flight, lease.grant, upstream)
        lease.on_revoke = partial(_reclaim, attempt, flight.endpoint)
        if track.shut:
            fault = await self._trial(attempt)
        else:
            fault = await attempt.outcome
        if fault is not None and not fault.is_final:
            return self._blame(flight, attempt, fault)
        if track.failures and fault is None:
            self._recover(upstream)
        if fault is None and attempt.guard is not None:
            # The engine is done, so its slot does not wait for the guardrails.
            flight.reply.on_content = None
            lease.release(flight.used()[2])
            await attempt.guard.drained()
        return fault or attempt.refusal

    def _start(self, flight: Flight, grant: Grant, upstream: Upstream) -> Attempt:
        call, reply, endpoint = flight.call, flight.reply, flight.endpoint
        sending = outbound(flight, upstream, grant)
        pieces, dropped, plan = sending.pieces, sending.dropped, sending.plan
        if plan is None:
            attempt = Attempt(endpoint, call, upstream, reply, flight.max_response_bytes)
        else:
            attempt = TranslatedAttempt(endpoint, call, upstream, reply, flight.max_response_bytes)
            attempt.plan = plan
        if flight.screening or flight.keep or reply.transcript is not None:
            add_stages(flight, attempt)
        if flight.asked.marks_state and plan is None and endpoint in (MESSAGES, RESPONSES):
            attempt.then = MarkingStage(upstream.target.issuer, attempt.then)
        if reply.span.trace_id:
            pieces[0] = trace_attempt(flight, attempt, bytes(pieces[0]))
        attempt.start(pieces)
        # The rest happens while the upstream works.
        if flight.attempt is None:
            overhead = attempt.started_at - flight.received_at - flight.waited
            self._instruments.overhead.observe((), overhead)
        if dropped or flight.attempt is not None:
            reply.name_dropped([*call.dropped, *dropped])
        flight.attempt = attempt
        reply.name_grant(grant, flight.waited)
        reply.name_model(call.model, upstream.kind)
        reply.downstream.prepare(reply.all_headers())
        self._instruments.catch_up()
        return attempt

    async def _trial(self, attempt: Attempt) -> Fault | None:
        """Other requests keep away until it has content, or has ended."""
        upstream, began = attempt.upstream, monotonic()
        upstream.track.begin_trial(began)
        self._admission.cool(upstream.server.engine, TRIAL_SECONDS)
        attempt.on_content = partial(self._recover, upstream)
        try:
            return await attempt.outcome
        finally:
            if upstream.track.end_trial(began, monotonic()):
                self._admission.cool(upstream.server.engine, 0)

    def _recover(self, upstream: Upstream) -> None:
        if upstream.track.shut:
            self._admission.cool(upstream.server.engine, 0)
            log.info("the breaker of upstream %s is closed again", upstream.name)
        upstream.track.recover()

    def _blame(self, flight: Flight, attempt: Attempt, fault: Fault) -> Fault:
        upstream, health = attempt.upstream, self._site().config.health
        server, track, now = upstream.server, upstream.track, monotonic()
        if attempt.status == 404 and not upstream.model:
            return _no_such_model(flight.call.model)
        track.errors += 1
        hint = min(fault.wait or 0, MAX_HINT_SECONDS)
        if hint and fault.blame is Blame.BUSY:
            fault.error.headers = {"retry-after": str(ceil(hint))}
        rest = max(health.cooldown, hint)
        # A full engine is working well, whereas a provider that sheds load is as good as down.
        counts = fault.retryable and (fault.blame is Blame.UPSTREAM or not upstream.is_vllm)
        if counts and track.fail(health.breaker_failures, now + rest):
            log.warning("the breaker of upstream %s is open: %s", upstream.name, fault)
        if fault.blame is Blame.UPSTREAM or track.shut > now:
            self._admission.cool(server.engine, rest)
        elif hint:
            self._admission.cool(server.engine, hint)
        if fault.blame is Blame.UPSTREAM and server.quiet_until <= now:
            log.warning("%s on %s: %s", flight.reply.request_id, upstream.name, fault)
            server.quiet_until = now + health.cooldown
        return fault


def usable(route: Route, *, last: bool) -> list[str]:
    """The engines whose breakers let a request through.

    With nowhere else to go, so does a vLLM that passes its health check: one tenant's requests
    may be all that fails on it, and must not lock the others out.
    """
    now = monotonic()
    engines = [engine for engine, upstream in route.items() if upstream.track.shut <= now]
    if engines or not last:
        return engines
    return [engine for engine, each in route.items() if each.is_vllm and each.server.healthy]


def all_shut(route: Route) -> Fault:
    wait = min(upstream.track.shut for upstream in route.values()) - monotonic()
    seconds = ceil(min(max(wait, 1), MAX_HINT_SECONDS))
    message = f"This model has failed too often to be called just now. Try again in {seconds} s."
    error = ApiError(503, "breaker_open", message, headers={"retry-after": str(seconds)})
    return Fault(Blame.BUSY, error)


def _no_such_model(name: str) -> Fault:
    """The name was the client's, so the upstream is well. Another may have that model."""
    error = ApiError(404, "model_not_found", f"The model {quoted(name)} does not exist.")
    error.param = "model"
    fault = Fault(Blame.BUSY, error)
    fault.retryable = False
    return fault


def _reclaim(attempt: Attempt, endpoint: Endpoint) -> None:
    attempt.fail(reclaimed(endpoint.overload_status))
