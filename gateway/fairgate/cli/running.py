"""Running a gateway in the foreground, for `serve` and `demo`."""

import asyncio
import errno
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import click

from fairgate.config.schema import Config
from fairgate.config.secrets import SecretError
from fairgate.server.gateway import Gateway, run_gateway
from fairgate.server.process import run_until_signalled
from fairgate.store import StoreError
from fairgate.telemetry.logs import configure_logging


def run(config: Config, when_ready: Callable[[Config, Gateway], Awaitable[None]]) -> None:
    async def main(stop: asyncio.Event) -> None:
        async with run_gateway(config) as gateway:
            await when_ready(config, gateway)
            await stop.wait()

    configure_logging()
    run_until_signalled(main)


async def announce(config: Config, gateway: Gateway) -> None:
    click.echo(f"Fairgate is listening on {gateway.url}")


@contextmanager
def explain_failures() -> Iterator[None]:
    """What an operator can mend is a sentence, not a traceback."""
    try:
        yield
    except (SecretError, StoreError) as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        advice = ". Choose another with --listen." if error.errno == errno.EADDRINUSE else ""
        raise click.ClickException(f"{error}{advice}") from None
