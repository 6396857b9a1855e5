"""Asks vLLM for the length of a prompt whose answer ended before it was counted.

A Responses stream has no counts before its last event, and an estimate from bytes can be off by
half. vLLM's `/tokenize` applies the same chat template, and takes no slot.
"""

import asyncio
import logging

import httpx
import msgspec
from msgspec.structs import replace

from fairgate.proxy.attempt import Attempt
from fairgate.proxy.request import RequestState
from fairgate.wire import translate
from fairgate.wire.errors import ApiError
from fairgate.wire.json import encode
from fairgate.wire.usage import Count

RECOUNT_SECONDS = 2.0
MAX_RECOUNTS = 64  # at once; each keeps its request's body

log = logging.getLogger("fairgate")


class _Tokenized(msgspec.Struct):
    count: Count


def needs_recount(state: RequestState, attempt: Attempt) -> bool:
    """Whether the attempt's prompt would be billed by an estimate that its engine can replace."""
    if state.endpoint.name != "responses" or "tokenize" not in attempt.upstream.provider.routes:
        return False
    usage, call = attempt.usage(), state.call
    # The engine would fetch and decode media again.
    return usage.estimated and usage.prompt == call.prompt_estimate and not call.has_media


async def recount(state: RequestState, attempt: Attempt) -> None:
    """Gives the attempt the engine's count of its prompt. On any failure the estimate stands."""
    upstream, call = attempt.upstream, state.call
    try:
        chat = translate.plan("responses", msgspec.json.decode(call.public), upstream.target).body
        fields = chat | call.extras | call.opted_in
        asked = {name: fields.get(name) for name in ("messages", "tools", "chat_template_kwargs")}
        body = encode(asked | {"model": upstream.model or call.model})
        async with asyncio.timeout(RECOUNT_SECONDS):
            _, answer = await upstream.post("/tokenize", body)
        count = msgspec.json.decode(answer, type=_Tokenized).count
    except (ApiError, httpx.HTTPError, TimeoutError, msgspec.DecodeError) as error:
        log.debug("%s: its prompt was not counted: %s", state.reply.request_id, type(error))
    else:
        attempt.correct(replace(attempt.usage(), prompt=count))
