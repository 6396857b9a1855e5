"""Calls to the exporter sidecar. The gateway opens no bucket and holds no credential."""

from fairgate.contracts import exporter as api
from fairgate.sidecars.client import SidecarClient
from fairgate.sidecars.instance import Instance

PUT_SECONDS = 30.0
READ_SECONDS = 120.0
STATUS_SECONDS = 5.0


class Exports:
    """Every failure is a `SidecarError`. Keys are relative to the export's prefix."""

    def __init__(self, sidecar: SidecarClient) -> None:
        self._sidecar = sidecar

    async def put(self, export: str, key: str, body: bytes, lock: bool = True) -> None:
        """On return it is on an exporter's disk. After a failure it may be: put it again.

        A full spool refuses with the code "spool_full".
        """
        put = api.Put(export, key, body, lock)
        await self._sidecar.call(api.PUT, put, api.Spooled, timeout=PUT_SECONDS)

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

    async def _find(self, path: str, question: object) -> api.Stored | None:
        return (await self._sidecar.call(path, question, api.Found, timeout=READ_SECONDS)).object
