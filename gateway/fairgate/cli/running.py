"""Running a gateway in the foreground, for `serve` and `demo`."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from fairgate.infra.config.schema import Config
from fairgate.infra.config.secrets import SecretError
from fairgate.infra.sidecars.client import SidecarError
from fairgate.infra.store import StoreError
from fairgate.infra.telemetry.logs import configure_logging
from fairgate.infra.valkey import ValkeyError
from fairgate.infra.web.process import on_hangup, run_until_signalled
from fairgate.server.address_file import noted
from fairgate.server.gateway import Gateway, run_gateway
from fairgate.server.workers import Supervisor, Worker


def run(
    config: Config,
    load_again: Callable[[], Config],
    when_ready: Callable[[Config, Gateway], Awaitable[None]],
    path: Path | None = None,
    worker: Worker | None = None,
) -> None:
    """Serves until a signal stops it. SIGHUP applies what `load_again` returns."""

    async def main(stop: asyncio.Event) -> None:
        hangup = asyncio.Event()
        on_hangup(hangup.set)  # before anything slow: unhandled, the signal would end the process
        async with run_gateway(config, worker) as gateway:
            with noted(config.state_dir, gateway.admin_url, path):
                await when_ready(config, gateway)
                gateway.reload_on(hangup, load_again)
                await (worker.serve_until(stop) if worker else stop.wait())

    configure_logging(config.log)
    run_until_signalled(main)


def run_workers(config: Config, count: int, load_again: Callable[[], Config], path: Path) -> None:
    """Serves from `count` processes that share the port."""

    async def stay_silent(config: Config, gateway: Gateway) -> None:
        """The supervisor speaks once all are ready."""

    def work(config: Config, worker: Worker) -> int:
        try:
            with explain_failures():
                run(config, load_again, stay_silent, path, worker)
        except click.ClickException as error:
            error.show()
            return 1
        return 0

    configure_logging(config.log)
    supervisor = Supervisor(config, count, load_again, work)
    if not supervisor.run(_say_where):
        raise click.ClickException("a worker could not start")
    if failed := supervisor.failed_at_stop:
        raise click.ClickException(f"{failed} of the workers stopped with an error; see above")


def load_again(path: Path) -> Config:
    """Reads the configuration for a reload, and logs its warnings."""
    # Slow to import, and of no use to a gateway without a file.
    from fairgate.infra.config.load import load_config

    loaded = load_config(path)
    for warning in loaded.warnings:
        logging.getLogger("fairgate").warning("%s", warning)
    return loaded.config


async def announce(config: Config, gateway: Gateway) -> None:
    _say_where(gateway.url)


def _say_where(url: str) -> None:
    click.echo(f"Fairgate is listening on {url}")


@contextmanager
def explain_failures() -> Iterator[None]:
    """Turns the errors that an operator can mend into one sentence, with no traceback."""
    try:
        yield
    except (SecretError, SidecarError, StoreError, ValkeyError) as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        advice = ". Choose another with --listen." if error.errno == errno.EADDRINUSE else ""
        raise click.ClickException(f"{error}{advice}") from None
