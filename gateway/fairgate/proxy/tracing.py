"""The spans of a request to a model, and their attributes."""

import asyncio
from functools import partial
from urllib.parse import urlsplit

from fairgate.infra.telemetry.traces import Attributes, Context, record_caller, record_status
from fairgate.proxy.attempt import Attempt
from fairgate.proxy.reply import Reply
from fairgate.proxy.request import RequestState
from fairgate.proxy.settlement import CLIENT_LEFT
from fairgate.tenancy.callers import Caller
from fairgate.wire.faults import Fault
from fairgate.wire.usage import Usage

# Names from OpenTelemetry's conventions for generative AI, where they differ from ours.
_OPERATIONS = {"completions": "text_completion", "messages": "chat", "responses": "chat"}
_MAX_INT = 2**63 - 1


def trace_caller(span: Context, caller: Caller) -> None:
    """Records that authentication, which began with the request, has found this caller."""
    if span.sampled:
        span.child("auth", backdated=True).end()
        record_caller(span, caller.org, caller.team, caller.key_id)


def trace_attempt(state: RequestState, attempt: Attempt, head: bytes) -> bytes:
    """Starts an attempt's span. Returns its request's head, with the trace's headers for vLLM."""
    span = state.reply.span.child("upstream", "client")
    if span.sampled:
        _begin_attempt(span, state, attempt)
    if not attempt.upstream.provider.takes_trace_context or attempt.upstream.settings.is_hosted:
        return head
    return b"%b%b\r\n" % (head.removesuffix(b"\r\n"), span.header_lines().encode())


def _begin_attempt(span: Context, state: RequestState, attempt: Attempt) -> None:
    upstream, url = attempt.upstream, urlsplit(attempt.upstream.server.url)
    target = {"fairgate.model": state.model.name, "fairgate.upstream": upstream.name}
    before = state.attempt
    if (before.upstream is not upstream) if before else (state.model is not state.asked):
        state.reply.span.event("fallback", target)
    span.set(
        {
            **target,
            "gen_ai.operation.name": _operation(state),
            "gen_ai.provider.name": upstream.provider.trace_name or upstream.provider.kind,
            "gen_ai.request.model": upstream.model,
            "server.address": url.hostname,
            "server.port": url.port or (443 if url.scheme == "https" else 80),
        }
    )
    attempt.outcome.add_done_callback(partial(_end_attempt, span, attempt))


def _end_attempt(span: Context, attempt: Attempt, outcome: "asyncio.Future[Fault | None]") -> None:
    span.set({"http.response.status_code": attempt.status or None, **_usage(attempt.usage())})
    fault = None if outcome.cancelled() else outcome.result()
    if fault is not None and fault is not attempt.refusal:
        span.fail(fault.error.code)
    span.end()


def end_trace(reply: Reply, state: RequestState | None, code: str | None) -> None:
    """Ends the request's span. `code` is that of the error that the client got, if any."""
    if not (span := reply.span).sampled:
        return
    record_status(span, reply.status or CLIENT_LEFT, code)
    if not span.has("fairgate.key_id"):
        auth = span.child("auth", backdated=True)
        auth.fail(code or "cancelled")
        auth.end()
    if state is not None:
        span.set(_request(state))
    span.end()


def _request(state: RequestState) -> Attributes:
    call, grant = state.call, state.lease.grant if state.lease and state.pool else None
    first = state.reply.first_content_at
    return {
        "gen_ai.operation.name": _operation(state),
        "gen_ai.request.model": state.asked.name,
        "gen_ai.response.model": state.model.name if state.attempt else None,
        "gen_ai.request.stream": call.stream,
        "gen_ai.request.max_tokens": min(call.token_limit, _MAX_INT) or None,
        "gen_ai.request.choice.count": call.choices if call.choices > 1 else None,
        "gen_ai.response.time_to_first_chunk": first - state.received_at if first else None,
        "fairgate.pool": state.pool,
        "fairgate.priority": grant.priority if grant else None,
        "fairgate.borrowed": grant.borrowed if grant else None,
        "fairgate.cache": state.reply.headers.get("x-fairgate-cache"),
        **_usage(state.used()[0]),
    }


def _operation(state: RequestState) -> str:
    return _OPERATIONS.get(state.endpoint.name, state.endpoint.name)


def _usage(usage: Usage) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.prompt,
        "gen_ai.usage.output_tokens": usage.completion,
        "gen_ai.usage.cache_read.input_tokens": usage.cached or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write or None,
        "fairgate.usage.estimated": usage.estimated,
    }
