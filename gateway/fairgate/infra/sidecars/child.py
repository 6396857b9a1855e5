"""A sidecar that the gateway runs itself, and starts again when it dies."""

import asyncio
import logging
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from time import monotonic

import msgspec

from fairgate.infra.config.schema import Config
from fairgate.infra.config.secrets import random_secret
from fairgate.infra.config.transfer import config_to_json
from fairgate.infra.sidecars.client import Instance, SidecarClient, SidecarError
from fairgate.wire.contracts.supervision import Orders, Report

ANSWER_SECONDS = 90.0
STOP_SECONDS = 15.0
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 30.0

log = logging.getLogger("fairgate")


class Child:
    def __init__(self, client: SidecarClient, number: int) -> None:
        self.instance: Instance | None = None
        self.restarts = 0
        self._client = client
        self._number = number
        self._token = random_secret()
        self._process: Process | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._talking = asyncio.Lock()

    async def configure(self, config: Config) -> None:
        """Starts it, or has it reload. After a `SidecarError` it is as it was."""
        async with self._talking:
            if self._keeper is None:
                await self._spawn(config)
                self._keeper = asyncio.create_task(self._keep())
            elif self.instance is not None:
                await self._tell(config)
            self._config = config

    def kill(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def stop(self) -> None:
        if self._keeper is not None:
            self._keeper.cancel()
            await asyncio.gather(self._keeper, return_exceptions=True)
        self._withdraw()
        if (process := self._process) and process.stdin:
            process.stdin.close()
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), STOP_SECONDS)
            finally:
                self.kill()
            await process.wait()

    async def _spawn(self, config: Config) -> None:
        # A session of its own: Ctrl-C must not end it before the gateway has drained.
        # -P: nothing is imported from the working folder.
        command = (sys.executable, "-P", "-m", "fairgate_sidecars", self._client.name)
        try:
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, start_new_session=True
            )
        except OSError as error:
            raise self._failure(str(error)) from None
        try:
            url = await self._tell(config)
        except BaseException:
            self.kill()
            raise
        self.instance = Instance(url, self._token)
        self._client.instances.append(self.instance)
        log.info("the %s sidecar runs as process %d", self._client.name, self._process.pid)

    async def _tell(self, config: Config) -> str:
        assert self._process is not None
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin is not None
        assert stdout is not None
        orders = Orders(msgspec.Raw(config_to_json(config)), self._token, self._number)
        try:
            stdin.write(msgspec.json.encode(orders) + b"\n")
            line = await asyncio.wait_for(stdout.readline(), ANSWER_SECONDS)
            report = msgspec.json.decode(line, type=Report)
        except (OSError, RuntimeError, ValueError):
            self.kill()  # a late answer would be taken for that to the next orders
            raise self._failure("it ended, or gave no answer in time") from None
        if report.error:
            raise self._failure(report.error)
        return report.url

    async def _keep(self) -> None:
        pause = FIRST_PAUSE
        while self._process is not None:
            started = monotonic()
            status = await self._process.wait()
            self._withdraw()
            if monotonic() - started > LONGEST_PAUSE:
                pause = FIRST_PAUSE
            name = self._client.name
            log.warning("the %s sidecar ended (%d); starting it in %g s", name, status, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
            self.restarts += 1
            try:
                async with self._talking:
                    await self._spawn(self._config)
            except SidecarError as error:
                log.error("%s", error)

    def _withdraw(self) -> None:
        if self.instance is not None:
            self._client.instances.remove(self.instance)
            self.instance.close()
            self.instance = None

    def _failure(self, reason: str) -> SidecarError:
        return SidecarError(f"the {self._client.name} sidecar: {reason}", sent=False)
