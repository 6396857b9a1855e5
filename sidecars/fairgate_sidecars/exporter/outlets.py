"""The exports of the configuration in force, each with its spool and its open bucket."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

from fairgate.config.schema import Config
from fairgate.config.schema.exports import Export
from fairgate.objects import open_bucket, read_keys
from fairgate_sidecars.exporter.destination import Destination
from fairgate_sidecars.exporter.outlet import Outlet
from fairgate_sidecars.exporter.spool import Spool

# For the last deliveries of an export that is removed, or at shutdown.
CLOSE_SECONDS = 5.0


class _Opened(NamedTuple):
    destination: Destination
    keys: tuple[str, str] | None
    stack: AsyncExitStack


class Outlets:
    def __init__(self, slot: Path) -> None:
        self.by_name: dict[str, Outlet] = {}
        self._slot = slot
        self._exports: tuple[Export, ...] = ()
        self._opened: dict[str, _Opened] = {}
        self._spools: dict[str, Spool] = {}  # kept, so that counts go on if an export returns
        self._turn = asyncio.Lock()

    async def configure(self, config: Config) -> None:
        """All or nothing."""
        async with self._turn:
            await self._apply(config.export)

    async def refresh_keys(self) -> None:
        async with self._turn:
            await self._apply(self._exports)

    async def close(self) -> None:
        async with self._turn:
            await self._apply(())

    async def _apply(self, exports: tuple[Export, ...]) -> None:
        async with AsyncExitStack() as undo:
            opened = {export.name: await self._open(export, undo) for export in exports}
            undo.pop_all()
        old, self._opened, self._exports = self._opened, opened, exports
        for name, each in opened.items():
            if name in self.by_name:
                self.by_name[name].destination = each.destination
            else:
                self.by_name[name] = Outlet(self._spools[name], each.destination)
        gone = [self.by_name.pop(name) for name in old.keys() - opened.keys()]
        await asyncio.gather(*(outlet.close(CLOSE_SECONDS) for outlet in gone))
        for name, each in old.items():
            if each is not opened.get(name):
                await each.stack.aclose()

    async def _open(self, export: Export, undo: AsyncExitStack) -> _Opened:
        keys, known = await read_keys(export), self._opened.get(export.name)
        if known and (known.destination.export, known.keys) == (export, keys):
            return known
        if export.name not in self._spools:
            self._spools[export.name] = await asyncio.to_thread(Spool, self._slot, export.name)
        stack = await undo.enter_async_context(AsyncExitStack())
        bucket = await stack.enter_async_context(open_bucket(export, attempts=1))
        return _Opened(Destination(export, bucket), keys, stack)
