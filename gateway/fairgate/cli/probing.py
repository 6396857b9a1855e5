"""What `fairgate doctor` and `fairgate calibrate` share: both put load on real engines."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING

import click

from fairgate.cli.configuration import config_option
from fairgate.cli.options import Command, together

if TYPE_CHECKING:
    from fairgate.probes.targets import Target

INTERRUPTED = 130


def probe_options(*, seconds: int) -> Callable[[Command], Command]:
    return together(
        config_option,
        click.option(
            "--max-concurrency",
            type=click.IntRange(4, 65_536),
            default=2048,
            metavar="N",
            show_default=True,
            help="The most requests to put on an engine at once.",
        ),
        click.option(
            "--timeout",
            type=click.IntRange(1, 86_400),
            default=seconds,
            metavar="SECONDS",
            show_default=True,
            help="The longest that an engine is kept under load.",
        ),
        click.option("-y", "--yes", is_flag=True, help="Do not ask before loading the engines."),
        click.option("--json", "as_json", is_flag=True, help="Print the results as JSON."),
    )


def list_engines(engines: Iterable[list[Target]]) -> None:
    for targets in engines:
        models = ", ".join(dict.fromkeys(target.model.name for target in targets))
        click.echo(f"  {targets[0].url} ({models})", err=True)
    click.echo(err=True)


def run_probes(probes: Callable[[], Awaitable[None]]) -> None:
    """A signal cancels them, which aborts their requests, and then ends the command."""
    import asyncio

    from fairgate.web.process import run_until_signalled

    finished = False

    async def main(stop: asyncio.Event) -> None:
        nonlocal finished
        work, signal = asyncio.ensure_future(probes()), asyncio.ensure_future(stop.wait())
        await asyncio.wait([work, signal], return_when=asyncio.FIRST_COMPLETED)
        work.cancel()
        signal.cancel()
        await work
        finished = True

    run_until_signalled(main)
    if not finished:
        click.echo("Interrupted. Every test request has been aborted.", err=True)
        raise SystemExit(INTERRUPTED)
