"""Calling a sidecar: on the least busy of its healthy instances, and on another if that fails."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import msgspec

from fairgate.config.schema import MIB
from fairgate.sidecars.instance import Instance, SidecarError

MAX_ANSWER_BYTES = 256 * MIB

T = TypeVar("T")
_encode = msgspec.json.Encoder().encode


class SidecarClient:
    """Every failure is a `SidecarError`. It lasts across reloads, while its instances change."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.instances: list[Instance] = []
        self._turn = 0

    async def call(
        self,
        path: str,
        message: object,
        answer: type[T],
        *,
        timeout: float,
        on: Instance | None = None,
    ) -> T:
        """For a call that does no harm if it is made twice."""
        chunks: list[bytes] = []
        await self._send(path, message, chunks.append, chunks.clear, timeout, on)
        try:
            return msgspec.json.decode(b"".join(chunks), type=answer)
        except (ValueError, RecursionError):
            raise SidecarError("its answer is malformed", status=502, code="bad_answer") from None

    async def call_once(
        self, path: str, message: object, on_data: Callable[[bytes], None], *, timeout: float
    ) -> None:
        """Sends it at most once, and passes the answer on as it comes."""
        await self._send(path, message, on_data, None, timeout, None)

    async def _send(
        self,
        path: str,
        message: object,
        on_data: Callable[[bytes], None],
        start_over: Callable[[], None] | None,
        timeout: float,
        only: Instance | None,
    ) -> None:
        body = _encode(message)
        failure = SidecarError(f"the {self.name} sidecar is not running", sent=False)
        try:
            async with asyncio.timeout(timeout):
                for instance in [only] if only else self.in_order():
                    try:
                        return await instance.request(
                            path, body, on_data, MAX_ANSWER_BYTES, resend=start_over is not None
                        )
                    except SidecarError as error:
                        if error.sent and (error.status or start_over is None):
                            raise
                        failure = error
                        if start_over is not None:
                            start_over()
        except TimeoutError:
            raise SidecarError(f"no answer within {timeout:g} s", code="timeout") from None
        raise failure

    def in_order(self) -> list[Instance]:
        # The unhealthy come last rather than never: a health check can be out of date.
        self._turn = (self._turn + 1) % (len(self.instances) or 1)
        rotated = self.instances[self._turn :] + self.instances[: self._turn]
        return sorted(rotated, key=lambda each: (not each.healthy, each.in_flight))
