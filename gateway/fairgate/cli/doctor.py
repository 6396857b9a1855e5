"""`fairgate doctor`, and what it shares with `fairgate calibrate`."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from fairgate.cli.configuration import DEFAULT_CONFIG, load_or_exit

if TYPE_CHECKING:
    from fairgate.probes.doctor import Doctor, Examination
    from fairgate.probes.targets import Bounds, Target

INTERRUPTED = 130

Command = TypeVar("Command", bound=Callable[..., None])


def probe_options(*, seconds: int) -> Callable[[Command], Command]:
    options = [
        click.option(
            "-c",
            "--config",
            "path",
            type=click.Path(path_type=Path, readable=False),
            default=DEFAULT_CONFIG,
            show_default=True,
            help="The configuration file.",
        ),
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
    ]

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


@click.command()
@probe_options(seconds=120)
@click.option("--no-load", is_flag=True, help="Leave out the checks that fill an engine.")
def doctor(
    path: Path, max_concurrency: int, timeout: int, yes: bool, as_json: bool, no_load: bool
) -> None:
    """Check that each upstream, and state_dir, is set up as the gateway needs.

    It names the fix for each fault, and exits with 1 if a check failed. Testing priorities and
    preemption fills each idle engine for a few seconds.
    """
    from fairgate.probes import reports
    from fairgate.probes.doctor import Doctor
    from fairgate.probes.storage import check_state_dir
    from fairgate.probes.targets import Bounds

    bounds, config = Bounds(max_concurrency, timeout), load_or_exit(path)
    examiner = Doctor(config, bounds, may_load=not no_load)
    if _give_notice(examiner, bounds):
        ask_to_go_on(yes=yes)
    own = [check_state_dir(config)]
    done: list[Examination] = []

    async def examine() -> None:
        async for examination in examiner.examine():
            done.append(examination)
            if not as_json:
                click.echo("\n".join(reports.examination_lines(examination)))

    run_probes(examine)
    findings = [*own, *(finding for each in done for finding in each.checks)]
    failed = any(finding.status == "failed" for finding in findings)
    if as_json:
        click.echo(to_json({"ok": not failed, "gateway": own, "upstreams": done}))
    else:
        click.echo("\n".join([*reports.gateway_lines(own), reports.summary(done, own)]))
    raise SystemExit(int(failed))


def _give_notice(examiner: Doctor, bounds: Bounds) -> bool:
    """Whether any engine will be filled."""
    click.echo("Each vLLM gets a few one-token requests at the lowest priority.", err=True)
    loaded = [targets for url, targets in examiner.engines.items() if examiner.will_load(url)]
    if loaded:
        click.echo(
            f"These engines, if idle, are then filled in turn with up to {bounds.requests:,} "
            f"streams for up to {bounds.seconds:g} s.\nAll but one have the lowest priority. "
            "Requests that arrive meanwhile may have to wait.",
            err=True,
        )
    list_engines(loaded)
    return bool(loaded)


def list_engines(engines: Iterable[list[Target]]) -> None:
    for targets in engines:
        models = ", ".join(dict.fromkeys(target.model.name for target in targets))
        click.echo(f"  {targets[0].url} ({models})", err=True)
    click.echo(err=True)


def ask_to_go_on(*, yes: bool) -> None:
    if not yes and sys.stdin is not None and sys.stdin.isatty():
        click.confirm("Go on?", abort=True, err=True)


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


def to_json(value: object) -> str:
    import msgspec

    return msgspec.json.format(msgspec.json.encode(value)).decode()
