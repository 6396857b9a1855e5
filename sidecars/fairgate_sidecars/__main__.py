"""`python -m fairgate_sidecars NAME`: a sidecar as the gateway's child."""

import asyncio
import logging
import os
import signal
import sys
import threading
import time

import msgspec

from fairgate.infra.config.schema import MIB, Address
from fairgate.infra.config.secrets import SecretError
from fairgate.infra.config.transfer import config_from_json
from fairgate.infra.objects import BucketError
from fairgate.infra.sidecars.child import STOP_SECONDS
from fairgate.infra.web.process import run_until_signalled
from fairgate.wire.contracts.supervision import Orders, Report
from fairgate_sidecars.host import Host, alongside

MAX_ORDERS_BYTES = 64 * MIB

log = logging.getLogger("fairgate")


class _Parent:
    def __init__(self) -> None:
        # Whatever a library prints goes to the log, and not into the conversation.
        self._reports = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)
        self._orders = asyncio.StreamReader(MAX_ORDERS_BYTES)

    async def listen(self) -> None:
        protocol = asyncio.StreamReaderProtocol(self._orders)
        await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)

    async def orders(self) -> Orders | None:
        line = await self._orders.readline()
        return msgspec.json.decode(line, type=Orders) if line.endswith(b"\n") else None

    def report(self, report: Report) -> None:
        self._reports.write(msgspec.json.encode(report) + b"\n")

    def report_failure(self, error: Exception) -> None:
        if not isinstance(error, BucketError | SecretError | OSError | ValueError):
            log.error("unexpected failure", exc_info=error)
        self.report(Report(error=str(error)[:2000] or type(error).__name__))


async def _follow(parent: _Parent, host: Host, url: str, stop: asyncio.Event) -> None:
    try:
        while orders := await parent.orders():
            try:
                await host.reload(config_from_json(bytes(orders.config)))
            except Exception as error:  # the gateway decides what a failed reload means
                parent.report_failure(error)
            else:
                parent.report(Report(url))
    finally:
        stop.set()


async def _main(stop: asyncio.Event) -> None:
    parent = _Parent()
    await parent.listen()
    if (orders := await parent.orders()) is None:
        return
    config = config_from_json(bytes(orders.config))
    host, url = Host(sys.argv[1], config, orders.token, orders.instance), None
    try:
        async with host.serving(Address("127.0.0.1", 0), None) as url:
            parent.report(Report(url))
            async with alongside(_follow(parent, host, url, stop)):
                await stop.wait()
    except Exception as error:
        if url is not None:
            raise
        parent.report_failure(error)


def _outlive_briefly(parent: int) -> None:
    """For a child that is stuck, and so does not act on the end of its input."""
    while os.getppid() == parent:
        time.sleep(1)
    signal.alarm(int(STOP_SECONDS))  # unhandled, it ends the process


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # reloads come from the gateway
    threading.Thread(target=_outlive_briefly, args=(os.getppid(),), daemon=True).start()
    run_until_signalled(_main)
