"""Judging a conversation piece by piece, so that what was judged before costs nothing."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from hashlib import sha256
from time import monotonic
from typing import TypeVar

import msgspec

from fairgate.wire.contracts.guardrails import Verdict
from fairgate.wire.errors import ApiError

MAX_SEGMENTS = 64  # of one message
MAX_CALLS_AT_ONCE = 8
MAX_VERDICTS = 100_000
VERDICT_SECONDS = 3600.0

Piece = TypeVar("Piece")
Categories = Sequence[str]


def segments(text: str, size: int, overlap: int) -> list[str]:
    """Parts of at most `size` bytes. Whatever fits in `overlap` is whole in one of them."""
    data = text.encode()
    starts = range(0, max(len(data) - overlap, 1), size - overlap)
    if len(starts) > MAX_SEGMENTS:
        most = starts[MAX_SEGMENTS] + overlap
        raise ApiError(413, "too_long", f"This guardrail reads {most} bytes of a message at most.")
    parts = (data[start : start + size].decode(errors="ignore") for start in starts)
    return [part for part in parts if part.strip()]


class Verdicts:
    """Keeps digests, not texts. The least recently used goes first."""

    def __init__(self) -> None:
        self._known: OrderedDict[bytes, tuple[float, Categories]] = OrderedDict()

    async def judge(
        self,
        scope: object,
        pieces: Iterable[Piece],
        ask: Callable[[list[Piece]], Awaitable[Sequence[Categories]]],
        *,
        batch: int = 1,
    ) -> Verdict:
        """Each answer is kept as it comes, so a retry after a time-out gets further."""
        found: set[str] = set()
        new: dict[bytes, Piece] = {}
        for piece in pieces:
            key = sha256(msgspec.msgpack.encode((scope, piece))).digest()
            expires, categories = self._known.get(key, (0.0, ()))
            if expires > monotonic():
                self._known.move_to_end(key)
                found.update(categories)
            else:
                new[key] = piece
        keys = list(new)
        batches = [keys[start : start + batch] for start in range(0, len(keys), batch)]

        async def work() -> None:
            while batches:
                some = batches.pop()
                for key, categories in zip(some, await ask([new[k] for k in some]), strict=True):
                    self._keep(key, categories)
                    found.update(categories)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in batches[:MAX_CALLS_AT_ONCE]:
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return Verdict(sorted(found), cached=not new)

    def _keep(self, key: bytes, categories: Categories) -> None:
        self._known[key] = monotonic() + VERDICT_SECONDS, tuple(categories)
        self._known.move_to_end(key)
        if len(self._known) > MAX_VERDICTS:
            self._known.popitem(last=False)
