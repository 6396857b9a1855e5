"""Builds the request for one upstream: the call as it stands, adjusted, or translated.

A call is encoded once, for vLLM. Only an upstream that needs something else has it decoded again.
"""

from functools import lru_cache
from os import urandom

from msgspec import Struct
from msgspec.json import decode
from msgspec.structs import replace

from fairgate.admission.fairshare.messages import Grant
from fairgate.admission.scheduler_class import CALL_FIELD, LABEL_HEADER, Label
from fairgate.infra.transport.connection import Piece
from fairgate.proxy.request import RequestState
from fairgate.proxy.upstreams.upstream import Upstream
from fairgate.wire import charges, translate
from fairgate.wire.audio import form_body
from fairgate.wire.json import Object, encode
from fairgate.wire.prefix import with_stable_prefix
from fairgate.wire.translate.events import as_plain

_NO_LABEL = "fairgate?"  # of a model outside any pool
_USAGE = {"include_usage": True}
_RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}


class Outbound(Struct, gc=False):
    """The bytes of one attempt, and the plan for its answer if it was translated."""

    pieces: list[Piece]  # the head, then the body
    dropped: list[str]  # beyond those of the call
    plan: translate.Plan | None = None
    assembled: bool = False  # it asks for a stream, though the client did not
    count_key: str = ""  # random, so that no client can name another call's counts


def outbound(state: RequestState, upstream: Upstream, grant: Grant) -> Outbound:
    """Builds one attempt. Raises `ApiError` for what this upstream cannot be asked."""
    call, endpoint, provider = state.call, state.endpoint, upstream.provider
    priority = grant.priority if endpoint.usage and provider.takes_priority else None
    own, headers = _own_fields(state, upstream, priority), None
    dropped: list[str] = []
    state.terms = None
    scheduling = "" if priority is None else f"x-vllm-priority: {priority}\r\n"
    label = _NO_LABEL if scheduling and endpoint.reader and upstream.server.keeps_counts else ""
    count_key = urandom(12).hex() if label else ""
    if scheduling and (slowdown := state.model.max_slowdown):
        org = state.caller.org
        label = _label(org, state.model.shares.get(org, 0), grant.reserved, slowdown)
        if grant.rank is not None:
            scheduling += f"x-data-parallel-rank: {grant.rank}\r\n"
    if label:
        scheduling += f"{LABEL_HEADER}: {label}{count_key and CALL_FIELD}{count_key}\r\n"
        if "session_id" in own:  # vLLM would take it for the label
            dropped.append("session_id")
    if not provider.takes_extras:
        dropped += call.extras
    if state.model is not state.asked:
        dropped += [name for name in call.opted_in if name not in state.model.extra_fields]
        dropped = list(dict.fromkeys(dropped))
    for name in dropped:
        own.pop(name, None)
    if not endpoint.translated:
        if endpoint.name not in provider.routes:
            raise translate.route_not_served()
    elif not provider.takes_calls_unchanged or _needs_adjusting(state, upstream):
        fields = decode(call.public)
        if not translate.is_native(endpoint.name, upstream.target, fields):
            return _translated(state, upstream, fields, own, scheduling, count_key)
        fields = _adjusted(state, upstream, fields, dropped)
        dropped += [name for name in upstream.target.drop if own.pop(name, None) is not None]
        if provider.has_accounts and endpoint.usage:
            priced, allowed = state.model.prices.stated, state.model.extra_fields
            state.terms = charges.keep_priced_terms(fields, own, priced, dropped)
            if upstream.takes_unknown_fields:
                charges.keep_priced_services(fields, priced, allowed, dropped)
        call = replace(call, public=encode(fields))
        headers = provider.version_headers
        if provider.takes_client_headers:
            headers = headers | call.headers
    if "think" in own and "think" in call.extras:
        dropped += _switch_thinking(own)
    if call.upload:
        content_type, form = form_body(call, call.upload, own)
        size, request_id = sum(map(len, form)), state.reply.request_id
        head = upstream.head(endpoint.path, size, request_id, scheduling, None, content_type)
        return Outbound([head, *form], dropped)
    # A stream shows what was done, should the call end early. The scheduler class can be asked.
    if assembled := call.can_assemble and provider.streams_whole_answers and not count_key:
        own["stream"] = True
        if endpoint.usage_on_request:
            own["stream_options"] = _RUNNING_USAGE
    opening, rest = call.body(own)
    size = len(opening) + len(rest)
    head = upstream.head(endpoint.path, size, state.reply.request_id, scheduling, headers)
    return Outbound([head, opening, rest], dropped, assembled=assembled, count_key=count_key)


@lru_cache(maxsize=4096)
def _label(org: str, share: float, reserved: int, slowdown: float) -> str:
    """The text that tells the scheduler class whose a request is."""
    return Label(org, share, reserved, slowdown).encode()


def _needs_adjusting(state: RequestState, upstream: Upstream) -> bool:
    """Whether a call must be decoded again even for the kind that it was encoded for."""
    call, target = state.call, upstream.target
    if call.wide or call.needs_chat or target.drop or 0 < target.max_tokens < call.token_limit:
        return True
    may_be_marked = state.asked.marks_state or state.endpoint.engine_reads_signatures
    return may_be_marked and translate.has_marks(call.public)


def _own_fields(state: RequestState, upstream: Upstream, priority: int | None) -> Object:
    """The part of the body that the gateway decides, or that depends on the upstream."""
    call = state.call
    fields = {**call.extras, **call.opted_in, "model": upstream.model or call.model}
    if call.stream and state.endpoint.usage_on_request:
        fields["stream_options"] = (
            _RUNNING_USAGE if upstream.provider.reports_running_usage else _USAGE
        )
    if priority is not None:
        # Embeddings read only the body, Messages only the header: both are always sent.
        fields["priority"] = priority
        if state.scope.salt is not None:
            fields["cache_salt"] = state.scope.salt
    return fields


def _switch_thinking(own: Object) -> list[str]:
    """Turns `think`, which vLLM ignores, into the template's switch. Returns what was dropped."""
    think = decode(own.pop("think"))
    if not isinstance(think, bool):
        return ["think"]
    given = decode(encode(own.get("chat_template_kwargs"))) or {}
    own["chat_template_kwargs"] = {"enable_thinking": think} | given
    return []


def _adjusted(
    state: RequestState, upstream: Upstream, fields: Object, dropped: list[str]
) -> Object:
    """Returns the fields for an upstream of the same API, and adds to `dropped` what it omits."""
    call, endpoint, target = state.call, state.endpoint, upstream.target
    if call.wide and not upstream.takes_unknown_fields:
        unknown = [name for name in fields if name not in endpoint.public and name != "stream"]
        dropped += unknown
        for name in unknown:
            del fields[name]
    if call.wide and not upstream.provider.reads_cache_markers:
        fields = with_stable_prefix(fields)
    if upstream.provider.has_accounts:
        translate.refuse_stored(fields)
    if translate.has_marks(call.public):
        fields = translate.unmarked(endpoint.name, fields, target.issuer)
    hosted = upstream.settings.is_hosted
    dropped += translate.apply_rules(endpoint.name, fields, target, hosted=hosted)
    return fields


def _translated(
    state: RequestState,
    upstream: Upstream,
    fields: Object,
    own: Object,
    scheduling: str,
    count_key: str,
) -> Outbound:
    call, target = state.call, replace(upstream.target, model=own["model"])
    if not upstream.provider.takes_extras:
        fields |= as_plain(call.extras)  # some, such as top_k, have a counterpart
    plan = translate.plan(state.endpoint.name, fields, target)
    own.pop("stream_options", None)
    del own["model"]
    body = encode(own | plan.body)
    plan.body = {}  # the plan lasts as long as the answer does
    head = upstream.head(plan.path, len(body), state.reply.request_id, scheduling, plan.headers)
    withheld = [name for name in call.opted_in if name not in own]
    return Outbound([head, body], plan.dropped + withheld, plan, count_key=count_key)
