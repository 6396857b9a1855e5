"""One call to one upstream.

An attempt runs in the upstream socket's callbacks, not in the handler's task: bytes are split
into events, metered, patched and pushed through its stages without a task switch. The handler only
awaits `outcome`, and can then replace the attempt as long as the client has no content.
"""

import asyncio
from time import monotonic

from fairgate.guard.stage import GuardStage
from fairgate.inference.reply import Reply
from fairgate.transport.connection import Piece, TransportError
from fairgate.upstreams.upstream import Upstream
from fairgate.wire import faults
from fairgate.wire.call import Call
from fairgate.wire.endpoints import Endpoint
from fairgate.wire.errors import ApiError
from fairgate.wire.faults import Blame, Fault
from fairgate.wire.json import decode_members
from fairgate.wire.readers import Event, Reader
from fairgate.wire.sse import EventSplitter, EventTooLarge
from fairgate.wire.stages import Stage
from fairgate.wire.usage import BYTES_PER_TOKEN, Usage

MAX_ERROR_BYTES = 64 * 1024
# Opening events are held until content follows, but no more of them than this.
MAX_HELD_BYTES = 1024 * 1024


class Attempt:
    def __init__(
        self, endpoint: Endpoint, call: Call, upstream: Upstream, reply: Reply, max_bytes: int
    ) -> None:
        self.upstream = upstream
        self.outcome: asyncio.Future[Fault | None] = asyncio.get_running_loop().create_future()
        self.status = 0  # the upstream's, once it has answered
        self.started_at = monotonic()
        self.then: Stage = reply
        self.guard: GuardStage | None = None  # the one stage that outlasts the upstream call
        self.refusal: Fault | None = None  # a stage's
        self._endpoint = endpoint
        self._call = call
        self._reply = reply
        self._max_bytes = max_bytes
        self._reader: Reader | None = None
        self._held: list[Event] = []
        self._body: list[bytes] = []
        self._size = 0
        self._usage: Usage | None = None
        self._open = False
        self._paused = False  # by a stage

    def start(self, pieces: list[Piece]) -> None:
        self._exchange = self.upstream.server.origin.send(pieces, self)
        self.upstream.server.in_flight += self._call.sequences
        self._open = True

    def abort(self, fault: Fault | None = None) -> None:
        """Closes the upstream call at once, and drops what its stages still hold."""
        if self.guard is not None:
            self.guard.close()
        if self._open:
            self._exchange.abort()
            self._end(fault)

    def fail(self, fault: Fault) -> None:
        """Does nothing once the upstream is done."""
        if self._open:
            if not self._reply.has_content:
                self._usage = Usage()  # nobody pays for a failure that gave them nothing
            self.abort(fault)

    def refuse(self, error: ApiError) -> None:
        """The upstream did its work, so that is charged and is not tried again."""
        self.refusal = Fault(Blame.REQUEST, error)
        self.abort(self.refusal)

    def hold(self, held: bool) -> None:
        if self._open and held != self._paused:
            self._paused = held
            self._on_pressure(self._reply.downstream.congested)

    def usage(self) -> Usage:
        """What the upstream has done for this request so far, as well as it is known."""
        if self._usage is not None:
            return self._usage
        if self._reader is not None:
            return self._reader.usage()
        if self._exchange.sent and self.status in (0, 200):
            return Usage(self._call.prompt_estimate, estimated=True)
        return Usage()

    def _end(self, fault: Fault | None) -> None:
        self._open = False
        self.upstream.server.in_flight -= self._call.sequences
        self._reply.downstream.watch_pressure(None)
        if not self.outcome.done():
            self.outcome.set_result(fault)

    def _on_pressure(self, congested: bool) -> None:
        if congested or self._paused:
            self._exchange.pause()
        else:
            self._exchange.resume()

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status = status
        if status != 200:
            self._max_bytes = MAX_ERROR_BYTES
        elif self._call.stream and self._endpoint.reader is not None:
            if not headers.get(b"content-type", b"").lower().startswith(b"text/event-stream"):
                return self.fail(faults.broken("it did not answer with an event stream"))
            self._reader = self._endpoint.reader(self._call)
            self._splitter = EventSplitter(self._max_bytes)
            self._reply.downstream.watch_pressure(self._on_pressure)
            self._on_pressure(self._reply.downstream.congested)

    def on_data(self, data: bytes) -> None:
        if self._reader is not None:
            return self._relay(self._reader, data)
        self._body.append(data)
        self._size += len(data)
        if self._size > self._max_bytes:
            too_large = faults.broken(f"its answer exceeds {self._max_bytes} bytes")
            self.fail(too_large if self.status == 200 else faults.from_status(self.status, b""))

    def on_end(self) -> None:
        body = b"".join(self._body)
        self._body.clear()
        if self._reader is not None:
            self.fail(faults.broken("it ended the stream before the answer was complete"))
        elif self.status != 200:
            self.fail(faults.from_status(self.status, body))
        else:
            self._answer(body)

    def on_error(self, error: TransportError) -> None:
        self.fail(faults.broken(str(error)))

    def _answer(self, body: bytes) -> None:
        try:
            members = decode_members(body)
            content = members[self._endpoint.answer_field]
        except (ValueError, KeyError):
            return self.fail(faults.broken("its answer is not what this API returns"))
        if self._endpoint.usage is not None:
            members["model"] = self._call.model
            written = len(content) // BYTES_PER_TOKEN if self._endpoint.reader else 0
            self._usage = self._endpoint.usage(members.get("usage")) or Usage(
                self._call.prompt_estimate, written, estimated=True
            )
        self._end(None)
        self.then.answer(members)

    def _relay(self, reader: Reader, data: bytes) -> None:
        events, fault = self._held, None
        try:
            for name, payload in self._splitter.feed(data):
                if event := reader.read(name, payload):
                    events.append(event)
                if reader.finished:
                    break
        except Fault as error:
            fault = error.with_traceback(None)
        except EventTooLarge as error:
            fault = faults.broken(str(error))
        except (ValueError, RecursionError):
            fault = faults.broken("it sent an event that is not what this API streams")
        if not reader.started:
            self._size += len(data) if events else 0
            reader.started = self._size > MAX_HELD_BYTES
        if reader.started and (events or reader.finished):
            self.then.events(events, last=reader.finished)
            events.clear()
        if fault is not None:
            self.fail(fault)
        elif reader.finished and self._open:
            self._exchange.finish()
            self._end(None)
