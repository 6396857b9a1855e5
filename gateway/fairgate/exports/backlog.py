"""Objects that exist only in the gateway's memory, until an exporter has spooled them."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from fairgate.config.schema import MIB
from fairgate.config.schema.exports import Export
from fairgate.exports.client import Exports
from fairgate.sidecars.instance import SidecarError

MAX_BYTES = 64 * MIB  # for each export
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0

log = logging.getLogger("fairgate")


class Parcel(NamedTuple):
    export: str
    key: str
    body: bytes
    lock: bool
    records: int


class Backlog:
    def __init__(self, exports: Exports, on_drop: Callable[[Parcel, str], None]) -> None:
        self.sizes: dict[str, int] = defaultdict(int)
        self._exports = exports
        self._on_drop = on_drop
        self._limits: dict[str, int] = {}
        self._queues: dict[str, deque[Parcel]] = defaultdict(deque)
        self._senders: dict[str, asyncio.Task[None]] = {}

    def configure(self, exports: Iterable[Export]) -> None:
        self._limits = {export.name: export.queue_size for export in exports}

    def add(self, parcel: Parcel) -> None:
        name, queue = parcel.export, self._queues[parcel.export]
        size = self.sizes[name] + len(parcel.body)
        if queue and (len(queue) >= self._limits.get(name, 0) or size > MAX_BYTES):
            return self._on_drop(parcel, "too much waits already")
        queue.append(parcel)
        self.sizes[name] = size
        if name not in self._senders or self._senders[name].done():
            self._senders[name] = asyncio.create_task(self._send(name))

    async def drain(self, seconds: float) -> None:
        if self._senders:
            await asyncio.wait(self._senders.values(), timeout=seconds)

    async def close(self) -> None:
        for sender in self._senders.values():
            sender.cancel()
        for sender in self._senders.values():
            with suppress(asyncio.CancelledError):
                await sender
        for name, queue in self._queues.items():
            while queue:
                self._on_drop(self._pop(name), "no exporter took it before the gateway stopped")

    async def _send(self, name: str) -> None:
        queue, pause = self._queues[name], FIRST_PAUSE
        while queue:
            _, key, body, lock, _ = queue[0]
            try:
                await self._exports.put(name, key, body, lock)
            except SidecarError as error:
                if name not in self._limits:
                    self._on_drop(self._pop(name), "its export was removed")
                elif error.status in (400, 413):
                    self._on_drop(self._pop(name), f"the exporter refused it: {error}")
                else:
                    if pause == FIRST_PAUSE:
                        log.warning('request logs for export "%s" wait: %s', name, error)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, LONGEST_PAUSE)
            else:
                self._pop(name)
                pause = FIRST_PAUSE

    def _pop(self, name: str) -> Parcel:
        parcel = self._queues[name].popleft()
        self.sizes[name] -= len(parcel.body)
        return parcel
