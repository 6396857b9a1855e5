"""A call on its way through the sidecar."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

import msgspec

from fairgate.contracts.mcp import CALL, Call, Outcome, Progress
from fairgate.sidecars.client import MAX_ANSWER_BYTES, SidecarClient
from fairgate.sidecars.instance import SidecarError
from fairgate.wire.sse import EventSplitter

# Progress that guardrails have yet to read. Past this, the oldest is dropped.
MAX_BACKLOG = 1024

_decode = msgspec.json.Decoder(Progress | Outcome).decode


async def relay(
    sidecar: SidecarClient,
    call: Call,
    timeout: float,
    on_progress: Callable[[list[Progress]], Awaitable[None]],
) -> Outcome:
    """Raises `SidecarError`. Cancelling it closes the connection, which cancels the call."""
    splitter, news = EventSplitter(MAX_ANSWER_BYTES), asyncio.Event()
    backlog: deque[Progress] = deque(maxlen=MAX_BACKLOG)
    outcomes: list[Outcome] = []

    def on_data(data: bytes) -> None:
        try:
            for event in (_decode(event) for _, event in splitter.feed(data)):
                if isinstance(event, Outcome):
                    outcomes.append(event)
                elif call.progress:
                    backlog.append(event)
                    news.set()
        except (ValueError, RecursionError):
            raise SidecarError("its answer is malformed", status=502, code="bad_answer") from None

    sending = asyncio.create_task(sidecar.call_once(CALL, call, on_data, timeout=timeout))
    sending.add_done_callback(lambda _: news.set())
    try:
        while backlog or not sending.done():
            if backlog:
                batch = list(backlog)
                backlog.clear()
                await on_progress(batch)
            else:
                await news.wait()
                news.clear()
    finally:
        sending.cancel()
        failure = sending.exception() if sending.done() and not sending.cancelled() else None
    if outcomes:
        return outcomes[0]
    raise failure or SidecarError("its answer has no outcome", status=502, code="bad_answer")
