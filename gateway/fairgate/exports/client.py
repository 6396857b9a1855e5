"""The gateway's side of exports. It opens no bucket and holds no credential.

An exporter delivers in the order in which it was given objects. For that to hold among several,
ordered objects go to one instance. If that fails, the next is first given all that the last may
not have delivered; delivering an object twice does no harm.
"""

import asyncio
from collections import defaultdict

from fairgate.contracts import exporter as api
from fairgate.sidecars.client import SidecarClient
from fairgate.sidecars.instance import Instance, SidecarError

PUT_SECONDS = 30.0
READ_SECONDS = 120.0
STATUS_SECONDS = 5.0
MAX_TRAIL_BYTES = api.MAX_OBJECT_BYTES


class _Trail:
    """One export's ordered objects that may still be in the spool of `instance`."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.instance: Instance | None = None
        self.puts: dict[str, api.Put] = {}

    def keep_last(self, count: int) -> None:
        for key in list(self.puts)[: max(len(self.puts) - count, 0)]:
            del self.puts[key]

    def has_room_for(self, put: api.Put) -> bool:
        held = sum(len(each.body) for each in self.puts.values() if each.key != put.key)
        return not held or held + len(put.body) <= MAX_TRAIL_BYTES


class Exports:
    """Every failure is a `SidecarError`. Keys are relative to the export's prefix."""

    def __init__(self, sidecar: SidecarClient) -> None:
        self._sidecar = sidecar
        self._trails: dict[str, _Trail] = defaultdict(_Trail)

    async def put(
        self, export: str, key: str, body: bytes, lock: bool = True, *, ordered: bool = True
    ) -> None:
        """On return it is on the exporter's disk. After a failure it may be: put it again.

        A full spool refuses with the code "spool_full".
        """
        put = api.Put(export, key, body, lock)
        if not ordered:
            await self._put(put, None)
            return
        trail = self._trails[export]
        async with trail.turn:
            failure = SidecarError("the exporter sidecar is not running", sent=False)
            instances = self._sidecar.in_order()
            instances.sort(key=lambda each: (not each.healthy, each is not trail.instance))
            for instance in instances:
                try:
                    return await self._put_in_order(put, trail, instance)
                except SidecarError as error:
                    failure = error
                    if error.code == "spool_full":
                        break
            raise failure

    async def newest(self, export: str, prefix: str) -> tuple[str, bytes] | None:
        """The last key under the prefix that has reached the destination, with its first bytes."""
        found = await self._find(api.NEWEST, api.Newest(export, prefix))
        return None if found is None else (found.key, found.body)

    async def read(self, export: str, key: str) -> bytes | None:
        """What was first written under the key, or None if nothing has arrived there."""
        found = await self._find(api.READ, api.Read(export, key))
        return None if found is None else found.body

    async def status(self, instance: Instance) -> api.Status:
        return await self._sidecar.call(
            api.STATUS, api.AskStatus(), api.Status, timeout=STATUS_SECONDS, on=instance
        )

    async def _put_in_order(self, put: api.Put, trail: _Trail, instance: Instance) -> None:
        if instance is not trail.instance:
            for earlier in trail.puts.values():
                await self._put(earlier, instance)
            trail.instance = instance
        if not trail.has_room_for(put):
            if status := (await self.status(instance)).exports.get(put.export):
                trail.keep_last(status.waiting)
            if not trail.has_room_for(put):
                raise SidecarError("too much waits for delivery", status=507, code="spool_full")
        spooled = await self._put(put, instance)
        trail.puts.setdefault(put.key, put)
        trail.keep_last(spooled.waiting)

    async def _put(self, put: api.Put, instance: Instance | None) -> api.Spooled:
        return await self._sidecar.call(api.PUT, put, api.Spooled, timeout=PUT_SECONDS, on=instance)

    async def _find(self, path: str, question: object) -> api.Stored | None:
        return (await self._sidecar.call(path, question, api.Found, timeout=READ_SECONDS)).object
