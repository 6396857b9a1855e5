"""One answer on its way from a provider's decoder to a client's encoder."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from fairgate.translate import failures
from fairgate.translate.clients.base import Encoder, Ending
from fairgate.translate.neutral import Arguments, Called, Mused, Piece, Said
from fairgate.translate.providers.base import PIECE_BYTES, Decoder
from fairgate.translate.seals import ID_MARK, digest
from fairgate.wire import faults
from fairgate.wire.json import Object
from fairgate.wire.usage import BYTES_PER_TOKEN, Usage

MINTED = "call_fg"
MAX_CALLS = 1024


class Relay:
    """Gives every call an id and arguments, and settles the stop reason and the usage."""

    def __init__(
        self, decoder: Decoder, encoder: Encoder, request_id: str, prompt_estimate: int
    ) -> None:
        self.decoder = decoder
        self.started = False
        self._encoder = encoder
        self._request_id = request_id
        self._prompt_estimate = prompt_estimate
        self._ids: set[str] = set()
        self._in_call = False
        self._bare_call = False
        self._written = 0  # bytes that stand for tokens
        self._overhead = 0

    @property
    def size(self) -> int:
        """About how much of the answer the two codecs may have in memory."""
        return self._written + self._overhead + self.decoder.held

    def write(self, pieces: Iterable[Piece]) -> Iterator[Object]:
        for piece in pieces:
            if isinstance(piece, Arguments):
                if not self._in_call:
                    raise ValueError("arguments without a call")
                if not (piece.text.strip() if self._bare_call else piece.text):
                    continue
                self._bare_call = False
            else:
                yield from self._next()
            if isinstance(piece, Called):
                piece.id = self._id_for(piece)
                self._in_call = self._bare_call = True
            if isinstance(piece, Said | Mused | Arguments):
                self._written += len(piece.text.encode())
            else:
                self._overhead += PIECE_BYTES + len(repr(piece))
            yield from self._encoder.write(piece)

    def close(self) -> Iterator[Object]:
        if (reason := self.decoder.reason) is None:
            raise failures.cut_short()
        # Truncation wins over a call, whose arguments may be cut.
        if reason in ("stop", "tool_calls", "function_call", "unknown") and self._ids:
            reason = "tool_calls"
        elif reason == "tool_calls":
            reason = "stop"
        yield from self._next()
        yield from self._encoder.close(Ending(reason, self.usage(), self.decoder.reasoning_tokens))

    def usage(self) -> Usage:
        known = self.decoder.usage or Usage(self._prompt_estimate, estimated=True)
        if not known.estimated:
            return known
        return replace(
            known, completion=max(known.completion, -(-self._written // BYTES_PER_TOKEN))
        )

    def _next(self) -> Iterator[Object]:
        if not self.started:
            self.started = True
            yield from self._encoder.open()
        if self._bare_call:
            yield from self._encoder.write(Arguments("{}"))
        self._in_call = self._bare_call = False

    def _id_for(self, call: Called) -> str:
        if not call.name or len(self._ids) >= MAX_CALLS:
            raise faults.broken(f"it made a tool call without a name, or more than {MAX_CALLS}")
        usable = call.id and call.id not in self._ids and ID_MARK not in call.id
        call_id = call.id if usable else MINTED + digest(f"{self._request_id} {len(self._ids)}", 22)
        self._ids.add(call_id)
        return call_id
