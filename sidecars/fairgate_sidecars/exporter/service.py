"""The exporter's routes and metrics."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from secrets import token_hex

from sanic import Request

from fairgate.config.text import reason
from fairgate.contracts import exporter as api
from fairgate.exports.figures import sample_exports
from fairgate.objects import BucketError
from fairgate.wire.errors import ApiError
from fairgate_sidecars.exporter.outlet import Outlet
from fairgate_sidecars.exporter.outlets import Outlets
from fairgate_sidecars.exporter.slots import own_slot
from fairgate_sidecars.exporter.spool import SpoolFull
from fairgate_sidecars.host import Host, alongside

KEY_SECONDS = 30.0

log = logging.getLogger("fairgate")


@asynccontextmanager
async def serve(host: Host) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        slot = stack.enter_context(own_slot(host.config.state_dir / "spool", host.instance))
        outlets = Outlets(slot)
        stack.push_async_callback(outlets.close)
        await outlets.configure(host.config)
        host.on_reload.append(outlets.configure)
        routes = _Routes(outlets)
        host.post(api.PUT, api.Put, routes.put)
        host.post(api.NEWEST, api.Newest, routes.newest)
        host.post(api.READ, api.Read, routes.read)
        host.post(api.STATUS, api.AskStatus, routes.status)
        sample_exports(host.metrics, routes.statuses)
        async with alongside(_follow_keys(outlets)):
            yield


async def _follow_keys(outlets: Outlets) -> None:
    while True:
        await asyncio.sleep(KEY_SECONDS)
        try:
            await outlets.refresh_keys()
        except BucketError as error:
            log.warning("%s; the keys in use stay", error)


class _Routes:
    def __init__(self, outlets: Outlets) -> None:
        self._outlets = outlets.by_name
        self._run = token_hex(8)

    async def put(self, put: api.Put, _: Request) -> api.Spooled:
        outlet = self._outlet(put.export, put.key)
        if len(put.body) > api.MAX_OBJECT_BYTES:
            raise ApiError(413, "too_large", f"An object has {api.MAX_OBJECT_BYTES} bytes at most.")
        try:
            return api.Spooled(await outlet.put(put))
        except SpoolFull:
            raise ApiError(507, "spool_full", f"The spool of {put.export} is full.") from None
        except OSError as error:
            message = f"The spool cannot be written: {reason(error)}."
            raise ApiError(507, "spool_failed", message) from None

    async def newest(self, ask: api.Newest, _: Request) -> api.Found:
        outlet = self._outlet(ask.export, ask.prefix + "x")  # a prefix is the start of a key
        return await _found(outlet.destination.newest(ask.prefix))

    async def read(self, ask: api.Read, _: Request) -> api.Found:
        return await _found(self._outlet(ask.export, ask.key).destination.read(ask.key))

    async def status(self, ask: api.AskStatus, _: Request) -> api.Status:
        return api.Status(self._run, self.statuses())

    def statuses(self) -> dict[str, api.ExportStatus]:
        return {name: outlet.status() for name, outlet in self._outlets.items()}

    def _outlet(self, export: str, key: str) -> Outlet:
        if export not in self._outlets:
            message = f"The exporter's configuration has no export {export[:128]!r}."
            raise ApiError(404, "unknown_export", message)
        if not api.is_key(key):
            message = f"A key has at most {api.MAX_KEY_CHARS} characters: {api.KEY_RULE}."
            raise ApiError(400, "invalid_key", message)
        return self._outlets[export]


async def _found(search: Awaitable[api.Stored | None]) -> api.Found:
    try:
        return api.Found(await search)
    except BucketError as error:
        raise ApiError(502, "destination_failed", str(error)) from None
