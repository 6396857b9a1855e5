"""Keeps the sidecars that a configuration needs: children, or instances that run elsewhere."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path
from time import monotonic

from fairgate.infra.config.schema import Config, SecretRef
from fairgate.infra.config.schema.services import MODULES
from fairgate.infra.sidecars.child import Child
from fairgate.infra.sidecars.client import MAX_ERROR_BYTES, Instance, SidecarClient, SidecarError
from fairgate.infra.telemetry.metrics import Metrics

CHECK_SECONDS = 2.0
HUNG_SECONDS = 60.0

log = logging.getLogger("fairgate")


class Sidecars:
    """All sidecars of a gateway. Indexing by a sidecar's name gives its client."""

    def __init__(self, metrics: Metrics) -> None:
        self._clients = {name: SidecarClient(name) for name in MODULES}
        self._children: dict[tuple[str, int], Child] = {}
        self._remote: dict[tuple[str, str, Path | None], Instance] = {}
        self._silent_since: dict[Instance, float] = {}
        self._config: Config | None = None
        metrics.sampled(
            "sidecar_healthy",
            "Instances that answer.",
            "sidecar",
            lambda: [
                ((name,), sum(each.healthy for each in self[name].instances))
                for name in (self._config.sidecars_needed() if self._config else ())
            ],
        )
        metrics.sampled(
            "sidecar_restarts_total",
            "Times that a child was started again.",
            "sidecar process",
            lambda: [(key, child.restarts) for key, child in self._children.items()],
        )

    def __getitem__(self, name: str) -> SidecarClient:
        return self._clients[name]

    async def configure(self, config: Config, tokens: Mapping[SecretRef, str]) -> None:
        """Returns once the children run on `config`. If one cannot, all stay on the old one."""
        if failures := await self._configure_children(config):
            if self._config is not None:
                await self._configure_children(self._config)
            await self.retire()
            raise failures[0]
        self._config = config
        self.connect(tokens)

    def connect(self, tokens: Mapping[SecretRef, str]) -> None:
        """Adds and removes the instances that run elsewhere, and gives them their tokens."""
        blocks = self._config.sidecars_needed().values() if self._config else ()
        wanted = {
            (block.name, url, block.ca_file): tokens[block.token_file]
            for block in blocks
            for url in block.urls
            if block.token_file
        }
        for gone in self._remote.keys() - wanted.keys():
            self[gone[0]].instances.remove(self._remote[gone])
            self._remote.pop(gone).close()
        for key, token in wanted.items():
            if key not in self._remote:
                self._remote[key] = Instance(key[1], token, key[2])
                self[key[0]].instances.append(self._remote[key])
            self._remote[key].token = token

    async def retire(self) -> None:
        """Stops the children that are no longer needed."""
        spare = self._children.keys() - _children_of(self._config)
        await asyncio.gather(*(self._children.pop(key).stop() for key in spare))

    async def watch(self) -> None:
        """Checks every instance's health for ever, and kills a child that has hung."""
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            instances = [each for client in self._clients.values() for each in client.instances]
            await asyncio.gather(*map(_check, instances))
            since, now = self._silent_since, monotonic()
            self._silent_since = {i: since.get(i, now) for i in instances if not i.healthy}
            for (name, _), child in self._children.items():
                if child.instance and now - since.get(child.instance, now) > HUNG_SECONDS:
                    log.warning("the %s sidecar has not answered for %g s", name, HUNG_SECONDS)
                    child.kill()

    async def close(self) -> None:
        self._config = None
        self.connect({})
        await self.retire()

    async def _configure_children(self, config: Config) -> list[BaseException]:
        """Starts or reloads the children that `config` needs, and returns their failures."""
        keys = _children_of(config)
        for name, number in keys - self._children.keys():
            self._children[name, number] = Child(self[name], number)
        attempts = (self._children[key].configure(config) for key in sorted(keys))
        return [each for each in await asyncio.gather(*attempts, return_exceptions=True) if each]


def _children_of(config: Config | None) -> set[tuple[str, int]]:
    blocks = config.sidecars_needed().values() if config else ()
    return {(b.name, number) for b in blocks if not b.urls for number in range(b.processes or 1)}


async def _check(instance: Instance) -> None:
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            await instance.request("/healthz", None, lambda _: None, MAX_ERROR_BYTES)
    except (SidecarError, TimeoutError) as error:
        instance.record_health(str(error) or f"no answer within {CHECK_SECONDS:g} s")
    else:
        instance.record_health(None)
