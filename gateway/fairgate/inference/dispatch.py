"""Sending a request upstream: choose, call, and try again until the client has content."""

import asyncio
import logging
from time import monotonic

from fairgate.config.schema import Config
from fairgate.inference.attempt import Attempt
from fairgate.inference.flight import Flight
from fairgate.inference.instruments import Instruments
from fairgate.upstreams.upstream import Upstream
from fairgate.wire.faults import Blame, Fault
from fairgate.wire.json import Object

SAME_UPSTREAM_PAUSE = 0.05
_USAGE = {"include_usage": True}
_RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}

log = logging.getLogger("fairgate")


class Dispatcher:
    def __init__(self, config: Config, instruments: Instruments) -> None:
        self._retries = config.retries
        self._cooldown = config.health.cooldown
        self._max_bytes = config.limits.max_response_bytes
        self._instruments = instruments

    async def run(self, flight: Flight) -> None:
        """Returns when the client has its whole answer; raises `ApiError` if it will not."""
        tried: list[Upstream] = []
        while True:
            upstream = flight.model.route.choose(tried)
            if upstream in tried:
                await asyncio.sleep(SAME_UPSTREAM_PAUSE * len(tried))
            fault = await self._start(flight, upstream).outcome
            if fault is None:
                return
            if fault.blame is Blame.REQUEST:
                raise fault.error
            self._hold_against(upstream, fault, flight)
            tried.append(upstream)
            if flight.reply.has_content or len(tried) > self._retries:
                raise fault.error
            self._instruments.retries[flight.model.name, upstream.name] += 1

    def _start(self, flight: Flight, upstream: Upstream) -> Attempt:
        call, reply = flight.call, flight.reply
        priority = flight.lease.grant.priority if flight.lease and upstream.is_vllm else None
        body = call.body(_own_fields(flight, upstream, priority))
        size = len(body[0]) + len(body[1])
        head = upstream.head(flight.endpoint.path, size, reply.request_id, priority)
        attempt = Attempt(flight.endpoint, call, upstream, reply, self._max_bytes)
        attempt.start([head, *body])
        reply.name_dropped(call.dropped if upstream.is_vllm else [*call.dropped, *call.extras])
        if flight.attempt is None:
            self._instruments.overhead.observe((), monotonic() - flight.received_at)
        flight.attempt = attempt
        return attempt

    def _hold_against(self, upstream: Upstream, fault: Fault, flight: Flight) -> None:
        if fault.blame is not Blame.UPSTREAM:
            return
        now = monotonic()
        # One line per cool-down, not one per request.
        if upstream.server.cooling_until <= now:
            log.warning("%s on %s: %s", flight.reply.request_id, upstream.name, fault)
            upstream.server.cooling_until = now + self._cooldown


def _own_fields(flight: Flight, upstream: Upstream, priority: int | None) -> Object:
    """The part of the body that the gateway decides, or that depends on the upstream."""
    call = flight.call
    fields = {**call.opted_in, "model": flight.model.upstream_name}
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
