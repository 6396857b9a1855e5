"""The life of a request. One pipeline serves every route; an `Endpoint` holds what differs.

From a request's fields to its model, and to a call that suits every upstream it may reach.
"""

import re
from collections.abc import Callable
from functools import partial
from time import monotonic, time

from msgspec.structs import replace
from sanic import Request

from fairgate.admission.leases import Admission, Permit
from fairgate.infra.telemetry.metrics import Metrics
from fairgate.infra.telemetry.tracer import Tracer
from fairgate.infra.web.app import as_api_error
from fairgate.infra.web.downstream import Downstream
from fairgate.infra.web.incoming import (
    client_address,
    credential,
    leave_body_unsent,
    new_request_id,
    read_body,
)
from fairgate.proxy.cache.lookup import CacheLookup, ResponseCache
from fairgate.proxy.catalog import Catalog, Model
from fairgate.proxy.claims import make_ask, make_claim
from fairgate.proxy.deadlines import Deadline, Deadlines
from fairgate.proxy.dialects import Dialect
from fairgate.proxy.dispatch import Dispatcher
from fairgate.proxy.guard.screening import Screening
from fairgate.proxy.guard.tickets import GuardTicket, is_ticket
from fairgate.proxy.guard.values import Guarding, Guards
from fairgate.proxy.metrics import RequestMetrics, sample_tokens
from fairgate.proxy.reply import Reply, Transcript
from fairgate.proxy.request import RequestState
from fairgate.proxy.settlement import Settlement
from fairgate.proxy.site import Site
from fairgate.proxy.tracing import end_trace, trace_caller
from fairgate.records.accounting.ledger import Ledger
from fairgate.tenancy.authenticator import Authenticator, Caller
from fairgate.wire import translate
from fairgate.wire.call import Call
from fairgate.wire.endpoints import CLASSIFY, COUNT_TOKENS, MESSAGES, RESPONSES, Endpoint
from fairgate.wire.errors import ApiError, invalid
from fairgate.wire.history import History, decode_conversation
from fairgate.wire.json import Object, decode_request
from fairgate.wire.media import MediaRules
from fairgate.wire.rewrite import model_name, rewrite

_ANTHROPIC_HEADERS = ("anthropic-version", "anthropic-beta")
_NAMES = re.compile(r"[A-Za-z0-9._, -]{0,4096}")


def choose_model(catalog: Catalog, fields: Object, caller: Caller) -> Model:
    """Leaves in `fields` the name that the answer will carry, which is never an alias."""
    if catalog.default is not None and fields.get("model") in (None, ""):
        fields["model"] = catalog.default
    model = catalog.find(model_name(fields), caller)
    if not model.takes_any_name:
        fields["model"] = model.name
    return model


def make_call(
    request: Request,
    endpoint: Endpoint,
    fields: Object,
    history: History | None,
    model: Model,
    caller: Caller,
    media: MediaRules,
) -> tuple[Call, tuple[Model, ...]]:
    """Also gives the fallbacks that it may use."""
    wide = model.takes_unknown_fields
    fallbacks = model.fallbacks and model.fallbacks_for(caller, fetches_media=False)
    if fallbacks:
        wide |= any(each.takes_unknown_fields for each in fallbacks)
    wide = wide and endpoint.name in translate.APIS
    if model.max_tokens is not None:
        translate.clamp(fields, model.max_tokens)
    needs_chat = endpoint is RESPONSES and translate.needs_chat(fields)
    call = rewrite(endpoint, fields, model.extra_fields, media, wide=wide, history=history)
    call.needs_chat = needs_chat
    if wide and endpoint in (MESSAGES, COUNT_TOKENS):
        call.headers = _anthropic_headers(request)
    if fallbacks and media.fetched:
        fallbacks = model.fallbacks_for(caller, fetches_media=True)
    return call, fallbacks


def asks_for_batch(request: Request) -> bool:
    if (wish := request.headers.getone("x-fairgate-class", None)) is None:
        return False
    if (wish := wish.strip().lower()) not in ("interactive", "batch"):
        raise invalid("X-Fairgate-Class", "X-Fairgate-Class must be 'interactive' or 'batch'.")
    return bool(wish == "batch")


def _anthropic_headers(request: Request) -> dict[str, str]:
    headers = {}
    for name in _ANTHROPIC_HEADERS:
        if value := ",".join(request.headers.getall(name, ())):
            if not _NAMES.fullmatch(value):
                raise invalid(name, f"The header {name} must be a list of names.")
            headers[name] = value
    return headers


class Pipeline:
    guards: Guards  # set before the first request
    tracer: Tracer  # likewise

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
        self.cache: ResponseCache | None = None
        self._site = site
        self._authenticator = authenticator
        self._admission = admission
        self._trouble = trouble
        self._instruments = RequestMetrics(metrics)
        self._dispatcher = Dispatcher(site, admission, self._instruments)
        self.settlement = Settlement(ledger, self._instruments)
        self._deadlines = Deadlines()
        self.flights = self._deadlines.running.values()
        sample_tokens(metrics, site, self.flights)
        self._stopping = False

    async def serve(
        self, request: Request, endpoint: Endpoint, dialect: Dialect | None = None
    ) -> None:
        reply = dialect.reply if dialect else Reply(Downstream(request), new_request_id())
        reply.span = self.tracer.begin(request)
        flight = code = None
        try:
            flight = await self._check(request, endpoint, reply, dialect)
            await self._run(flight, self.cache.visit(flight, request) if self.cache else None)
        except Exception as failure:
            error = as_api_error(failure)
            code = error.code
            if flight is None or not (flight.attempt or flight.from_cache):
                self._instruments.count_refusal(error)
                leave_body_unsent(request)
            reply.fail(error)
        finally:
            # No await here: a client that leaves cancels this task, even after its last byte.
            reply.close()
            if flight is not None:
                self.settlement.settle(flight)
            end_trace(reply, flight, code)

    async def _check(
        self, request: Request, endpoint: Endpoint, reply: Reply, dialect: Dialect | None
    ) -> RequestState:
        """Every refusal that costs nothing. The body is read only for a known caller."""
        token = credential(request)
        if ticket := self._ticket(token, endpoint):
            caller, reply.span = ticket.caller, self.tracer.join(request)
        else:
            caller = await self._authenticator.authenticate(token, client_address(request))
        trace_caller(reply.span, caller)
        policies = self._site().policies
        policy = policies.none if ticket else policies.of(caller)
        tags = policies.tags(caller, request.headers.getall(policies.tag_header, []))
        if dialect is None:
            body = await read_body(request, policy.max_body_bytes)
        else:
            body = await dialect.read(policy, self._site().config.limits)

        received_at, site = monotonic(), self._site()
        if endpoint.prompt_fields == ("messages",):
            fields, history = decode_conversation(body)
        else:
            fields, history = decode_request(body), None
        if ticket:
            model, guarding = site.catalog.find_for(model_name(fields), ticket), None
        else:
            model = choose_model(site.catalog, fields, caller)
            guarding = self.guards.of(caller) if endpoint.guarded else None
            if endpoint.usage is not None:
                policy.enforce(fields, tags)
        scope = site.isolation.scope(caller)
        media = MediaRules(model.media_hosts, scope.media_uuid)
        call, fallbacks = make_call(request, endpoint, fields, history, model, caller, media)
        reply.name_dropped(call.dropped)
        if error := self._trouble():
            raise error

        flight = RequestState(
            endpoint,
            caller,
            scope,
            model,
            call,
            reply,
            received_at,
            tags,
            lowered=asks_for_batch(request),
            max_response_bytes=policy.max_response_bytes,
            ticketed=ticket is not None,
            fallbacks=fallbacks,
        )
        if dialect is not None:
            dialect.adapt(flight)
        if guarding:
            flight.screening = _screening(flight, guarding)
        elif not ticket and (transcript := self._open_transcript(flight)) is not None:
            transcript.request(body)
        return flight

    def _ticket(self, token: str, endpoint: Endpoint) -> GuardTicket | None:
        if is_ticket(token, endpoint.path):
            return self.guards.services.tickets.read(token, time())
        if endpoint is CLASSIFY:
            raise ApiError(404, "no_route", "There is no route 'POST /classify' for clients.")
        return None

    def _open_transcript(self, flight: RequestState) -> Transcript | None:
        if self.open_transcript:
            flight.reply.transcript = self.open_transcript(flight.caller.team)
        return flight.reply.transcript

    async def _run(self, flight: RequestState, visit: CacheLookup | None) -> None:
        """Limits, guardrails, the cache, then a grant and the answer, all within the deadline."""
        call, reply, config = flight.call, flight.reply, self._site().config
        claim = make_claim(flight, config)
        permit = flight.permit = reply.permit = await self._admission.enter(claim)
        if flight.ticketed:
            # Budgets are charged but not asked: the request under check may hold all their room.
            permit = await self._admission.enter(replace(claim, scopes=()))
        if call.stream:
            writer = flight.endpoint.writer(call, reply.request_id, int(time()))
            reply.expect_events(writer, config.limits.stream_keep_alive)
        try:
            with Deadline(self._deadlines, flight, config.limits.max_request_duration) as deadline:
                if flight.screening:
                    await self._screen(flight, flight.screening, permit, visit)
                if visit is None:
                    await self._dispatcher.run(flight, permit)
                else:
                    await visit.run(partial(self._dispatcher.run, flight, permit), deadline)
        except TimeoutError:
            raise self._out_of_time(config.limits.max_request_duration) from None

    async def _screen(
        self, flight: RequestState, screening: Screening, permit: Permit, visit: CacheLookup | None
    ) -> None:
        async def may_spend(masked: Call) -> bool:
            if visit and await visit.look_up(masked):
                return False
            # Classifiers can cost, so budgets are asked first, with a lease that is in no queue.
            (await permit.acquire(None, make_ask(flight))).release(0)
            return True

        call = flight.call = await screening.check(flight.call, may_spend)
        if (transcript := self._open_transcript(flight)) is not None:
            fields = {"model": call.model, **call.extras, **call.opted_in}
            transcript.request(b"".join(call.body(fields)))

    def cut_short(self) -> None:
        """At shutdown: ends what still runs with an error that its client can retry."""
        self._stopping = True
        self.settlement.close()
        self._deadlines.expire_all()

    def _out_of_time(self, limit: float) -> ApiError:
        if self._stopping:
            message = "The gateway is shutting down. Send the request again."
            return ApiError(503, "shutting_down", message, headers={"retry-after": "1"})
        message = f"The request took more than {limit:g} s."
        return ApiError(504, "request_timeout", message)


def _screening(flight: RequestState, guarding: Guarding) -> Screening:
    reply = flight.reply
    review = guarding.review(reply.request_id, reply.headers, flight.tags)
    review.tally.trace.request = reply.span
    return Screening(guarding.plan, review, flight.endpoint)
