"""The end of every admitted request: release, charge, record. Nothing here awaits."""

from time import monotonic, time_ns

from fairgate.accounting.ledger import Ledger
from fairgate.accounting.record import Record
from fairgate.inference.flight import Flight
from fairgate.inference.instruments import Instruments

CLIENT_LEFT = 499


class Settlement:
    def __init__(self, ledger: Ledger, instruments: Instruments) -> None:
        self._ledger = ledger
        self._instruments = instruments

    def settle(self, flight: Flight) -> None:
        lease, attempt, caller, model = flight.lease, flight.attempt, flight.caller, flight.model
        if attempt is not None:
            attempt.abort()
        now = monotonic()
        usage, cost, share_usage = flight.used()
        if flight.permit is not None:
            flight.permit.settle(usage.prompt + usage.completion, cost)
        if lease is None:
            return
        lease.release(share_usage)
        if flight.endpoint.usage is None:
            return
        record = Record(
            id=flight.reply.request_id,
            time_ms=time_ns() // 1_000_000,
            org=caller.org,
            team=caller.team,
            key_id=caller.key_id,
            model=model.name,
            pool=model.pool or "",
            upstream=attempt.upstream.name if attempt else "",
            route=flight.endpoint.name,
            status=flight.reply.status or CLIENT_LEFT,
            prompt_tokens=usage.prompt,
            completion_tokens=usage.completion,
            cached_tokens=usage.cached,
            cache_write_tokens=usage.cache_write,
            cost=cost,
            unit=model.prices.unit,
            share_usage=share_usage,
            latency_ms=int((now - flight.received_at) * 1000),
            priority=lease.grant.priority,
            borrowed=lease.grant.borrowed,
            stream=flight.call.stream,
            estimated=usage.estimated,
            project=caller.project,
            user_id=caller.user_id,
            tags=flight.tags,
        )
        self._ledger.add(record)
        if flight.reply.transcript is not None:
            flight.reply.transcript.close(record)
        self._count(record)
        if attempt is not None:
            self._instruments.upstream.observe((model.name,), now - attempt.started_at)

    def _count(self, record: Record) -> None:
        counters, org, team, model = self._instruments, record.org, record.team, record.model
        counters.requests[org, team, model, record.status] += 1
        counters.tokens[org, team, model, "prompt"] += record.prompt_tokens
        counters.tokens[org, team, model, "completion"] += record.completion_tokens
        counters.tokens[org, team, model, "cached"] += record.cached_tokens
        if record.cost:
            counters.cost[record.unit][org, team, model] += record.cost / 1e12
        if record.estimated:
            counters.estimated[org, team, model] += 1
