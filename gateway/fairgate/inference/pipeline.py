"""The life of a request. One pipeline serves every route; an `Endpoint` holds what differs."""

import asyncio
from collections.abc import Callable
from time import monotonic, time

from msgspec.structs import replace
from sanic import Request

from fairgate.accounting.ledger import Ledger
from fairgate.admission.leases import Admission, Permit
from fairgate.guard.screening import Screening
from fairgate.guard.tickets import Ticket, is_ticket
from fairgate.guard.values import Guards
from fairgate.inference.asks import make_ask, make_claim
from fairgate.inference.dispatch import Dispatcher
from fairgate.inference.flight import Flight
from fairgate.inference.instruments import Instruments
from fairgate.inference.intake import choose_model, make_call
from fairgate.inference.reply import Reply
from fairgate.inference.settlement import Settlement
from fairgate.inference.site import Site
from fairgate.inference.transcript import Transcript
from fairgate.telemetry.metrics import Metrics
from fairgate.tenancy.authenticator import Authenticator
from fairgate.web.app import as_api_error
from fairgate.web.downstream import Downstream
from fairgate.web.incoming import (
    client_address,
    credential,
    leave_body_unsent,
    new_request_id,
    read_body,
)
from fairgate.wire.endpoints import CLASSIFY, Endpoint
from fairgate.wire.errors import ApiError, invalid
from fairgate.wire.json import decode_request
from fairgate.wire.media import MediaRules
from fairgate.wire.rewrite import model_name


class Pipeline:
    guards: Guards  # set before the first request

    def __init__(
        self,
        site: Callable[[], Site],
        authenticator: Authenticator,
        admission: Admission,
        trouble: Callable[[], ApiError | None],
        ledger: Ledger,
        metrics: Metrics,
    ) -> None:
        # Given a team; set while there are request logs.
        self.open_transcript: Callable[[str], Transcript | None] | None = None
        self._site = site
        self._authenticator = authenticator
        self._admission = admission
        self._trouble = trouble
        self._instruments = Instruments(metrics)
        self._dispatcher = Dispatcher(site, admission, self._instruments)
        self.settlement = Settlement(ledger, self._instruments)
        self._deadlines: set[asyncio.Timeout] = set()
        self._stopping = False

    async def serve(self, request: Request, endpoint: Endpoint) -> None:
        reply = Reply(Downstream(request), new_request_id())
        flight = None
        try:
            flight = await self._check(request, endpoint, reply)
            await self._run(flight)
        except Exception as failure:
            error = as_api_error(failure)
            if flight is None or flight.attempt is None:
                reason = "guardrail" if error.code == "guardrail_violation" else error.code
                self._instruments.denied[(reason,)] += 1
                leave_body_unsent(request)
            reply.fail(error)
        finally:
            # No await here: a client that leaves cancels this task, even after its last byte.
            reply.close()
            if flight is not None:
                self.settlement.settle(flight)

    async def _check(self, request: Request, endpoint: Endpoint, reply: Reply) -> Flight:
        """Every refusal that costs nothing. The body is read only for a known caller."""
        token = credential(request)
        if ticket := self._ticket(token, endpoint):
            caller, guarding = ticket.caller, None
        else:
            caller = await self._authenticator.authenticate(token, client_address(request))
        policies = self._site().policies
        policy = policies.none if ticket else policies.of(caller)
        tags = policies.tags(caller, request.headers.getall(policies.tag_header, []))
        body = await read_body(request, policy.max_body_bytes)
        received_at, site = monotonic(), self._site()
        fields = decode_request(body)
        if ticket:
            model = site.catalog.find_for(model_name(fields), ticket)
        else:
            model = choose_model(site.catalog, fields, caller)
            guarding = self.guards.of(caller)
            if endpoint.usage is not None:
                policy.enforce(fields, tags)
        scope = site.isolation.scope(caller)
        media = MediaRules(model.media_hosts, scope.media_uuid)
        call, fallbacks = make_call(request, endpoint, fields, model, caller, media)
        reply.name_dropped(call.dropped)
        if error := self._trouble():
            raise error
        terms = (tags, _asks_for_batch(request), policy.max_response_bytes)
        flight = Flight(endpoint, caller, scope, model, call, reply, received_at, *terms)
        flight.fallbacks = fallbacks
        if guarding:
            review = guarding.review(reply.request_id, reply.headers, tags)
            flight.screening = Screening(guarding.plan, review, endpoint)
        elif ticket:
            flight.ticketed = True
        elif (transcript := self._open_transcript(flight)) is not None:
            transcript.request(body)
        return flight

    def _ticket(self, token: str, endpoint: Endpoint) -> Ticket | None:
        if is_ticket(token, endpoint.path):
            return self.guards.services.tickets.read(token, time())
        if endpoint is CLASSIFY:
            raise ApiError(404, "no_route", "There is no route 'POST /classify' for clients.")
        return None

    def _open_transcript(self, flight: Flight) -> Transcript | None:
        if self.open_transcript:
            flight.reply.transcript = self.open_transcript(flight.caller.team)
        return flight.reply.transcript

    async def _run(self, flight: Flight) -> None:
        """Limits, guardrails, then a grant and the answer, all within the request's deadline."""
        call, reply, config = flight.call, flight.reply, self._site().config
        claim = make_claim(flight, config)
        permit = flight.permit = await self._admission.enter(claim)
        reply.headers.update(permit.headers)
        if flight.ticketed:
            # Budgets are charged but not asked: the request under check may hold all their room.
            permit = await self._admission.enter(replace(claim, scopes=()))
        if call.stream:
            writer = flight.endpoint.writer(call, reply.request_id, int(time()))
            reply.expect_events(writer, config.limits.stream_keep_alive)
        deadline = asyncio.timeout(config.limits.max_request_duration)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                if flight.screening:
                    await self._screen(flight, flight.screening, permit)
                await self._dispatcher.run(flight, permit)
        except TimeoutError:
            raise self._out_of_time(config.limits.max_request_duration) from None
        finally:
            self._deadlines.discard(deadline)

    async def _screen(self, flight: Flight, screening: Screening, permit: Permit) -> None:
        if screening.plan.pre.classifiers:
            # They can cost, so budgets are asked first, with a lease that is in no pool's queue.
            (await permit.acquire(None, make_ask(flight))).release(0)
        call = flight.call = await screening.check(flight.call)
        if (transcript := self._open_transcript(flight)) is not None:
            fields = {"model": call.model, **call.extras, **call.opted_in}
            transcript.request(b"".join(call.body(fields)))

    def cut_short(self) -> None:
        """At shutdown: ends what still runs with an error that its client can retry."""
        self._stopping = True
        self.settlement.close()
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    def _out_of_time(self, limit: float) -> ApiError:
        if self._stopping:
            message = "The gateway is shutting down. Send the request again."
            return ApiError(503, "shutting_down", message, headers={"retry-after": "1"})
        message = f"The request took more than {limit:g} s."
        return ApiError(504, "request_timeout", message)


def _asks_for_batch(request: Request) -> bool:
    wish = request.headers.getone("x-fairgate-class", "interactive").strip().lower()
    if wish not in ("interactive", "batch"):
        raise invalid("X-Fairgate-Class", "X-Fairgate-Class must be 'interactive' or 'batch'.")
    return bool(wish == "batch")
