"""Getting a request served: take a grant for its model and call it, or else for a fallback."""

import asyncio
from collections.abc import Callable
from time import monotonic

from msgspec.json import decode
from msgspec.structs import replace

from fairgate.admission.leases import Admission, Lease, Permit
from fairgate.fairshare.messages import MAX_REQUEUES, Ask
from fairgate.inference.asks import make_ask, make_claim
from fairgate.inference.calling import Calling, all_shut, usable
from fairgate.inference.catalog import Model
from fairgate.inference.flight import Flight
from fairgate.inference.instruments import Instruments
from fairgate.inference.site import Site
from fairgate.telemetry.traces import UNTRACED
from fairgate.translate import estimate_tokens
from fairgate.wire.endpoints import COUNT_TOKENS
from fairgate.wire.errors import ApiError
from fairgate.wire.faults import Blame, Fault


class _Saturated(Exception):
    """No slot came free within the model's `fallback_after`."""


class Dispatcher:
    def __init__(
        self, site: Callable[[], Site], admission: Admission, instruments: Instruments
    ) -> None:
        self._site = site
        self._instruments = instruments
        self._calling = Calling(site, admission, instruments)

    async def run(self, flight: Flight, permit: Permit) -> None:
        """Returns when the client has its whole answer; raises `ApiError` if it will not."""
        if flight.fallbacks:
            fault = await self._serve_by_any(flight, permit)
        else:
            fault = await self._serve(flight, permit, last=True)
        if fault is not None:
            raise await flight.screening.checked(fault.error) if flight.screening else fault.error

    async def _serve_by_any(self, flight: Flight, permit: Permit) -> Fault | None:
        """A fallback that refuses the request is passed over, and its refusal is not shown."""
        failure = saturated = None
        for model in (flight.asked, *flight.fallbacks):
            last = model is flight.fallbacks[-1]
            try:
                fault = await self._serve_by(model, flight, permit, last=last)
            except _Saturated:
                saturated = saturated or model
            except ApiError as refusal:
                if model is flight.asked and refusal.code != "no_upstream":
                    raise
                failure = failure or Fault(Blame.BUSY, refusal)
            else:
                if fault is None or fault.is_final or flight.reply.has_content:
                    return fault
                failure = fault
        if saturated is not None:
            return await self._serve_by(saturated, flight, permit, last=True)
        return failure

    async def _serve_by(
        self, model: Model, flight: Flight, permit: Permit, *, last: bool
    ) -> Fault | None:
        before, attempt = flight.model, flight.attempt
        if flight.lease is not None:
            flight.lease.release(0)
        flight.turn_to(model)
        permit.redirect(make_claim(flight, self._site().config))
        try:
            return await self._serve(flight, permit, last=last)
        finally:
            if flight.attempt is attempt:
                flight.turn_to(before)  # the record names the model that was last called
            elif model is not flight.asked:
                self._instruments.fallbacks[flight.asked.name, model.name] += 1

    async def _serve(self, flight: Flight, permit: Permit, *, last: bool) -> Fault | None:
        model = flight.model
        if flight.endpoint is COUNT_TOKENS and not model.counts_tokens:
            flight.reply.answer({"input_tokens": estimate_tokens(decode(flight.call.public))})
            return None
        if model.has_open_breaker() and not usable(model.route, last=last):
            # Before the queue, where it would wait only to be turned away.
            for upstream in model.route.values():
                upstream.track.skipped += 1
            return all_shut(model.route)
        ask = make_ask(flight)
        for requeues in range(MAX_REQUEUES + 1):
            waiting = flight.reply.span.child("queue") if flight.pool else UNTRACED
            try:
                if last or model.fallback_after is None:
                    lease = await permit.acquire(flight.pool, ask)
                else:
                    lease = await _acquire_soon(flight, permit, ask)
            finally:
                waiting.end()
            self._admitted(flight, lease)
            fault = await self._calling.run(flight, lease, last=last)
            if fault is None or fault.blame is not Blame.RECLAIMED:
                break
            unnoticed = not flight.reply.has_content and requeues < MAX_REQUEUES
            outcome = "requeued" if unnoticed else "failed"
            self._instruments.reclaims[model.pool, flight.caller.org, outcome] += 1
            if not unnoticed:
                break
            lease.release(0)
            ask = replace(ask, resumed=True)
        return fault

    def _admitted(self, flight: Flight, lease: Lease) -> None:
        flight.lease = lease
        flight.waited += lease.grant.waited
        flight.reply.on_content = lease.answering
        if (pool := flight.pool) is not None:
            self._instruments.queue_wait.observe((pool, flight.caller.org), lease.grant.waited)


async def _acquire_soon(flight: Flight, permit: Permit, ask: Ask) -> Lease:
    began = monotonic()
    try:
        async with asyncio.timeout(flight.model.fallback_after):
            return await permit.acquire(flight.pool, ask)
    except TimeoutError:
        pass
    except ApiError as refusal:
        if refusal.code not in ("queue_full", "queue_timeout"):
            raise
    flight.waited += monotonic() - began
    raise _Saturated
