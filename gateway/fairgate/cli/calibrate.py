"""`fairgate calibrate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fairgate.cli.configuration import load_or_exit
from fairgate.cli.options import confirm
from fairgate.cli.output import print_json
from fairgate.cli.probing import list_engines, probe_options, run_probes
from fairgate.config.schema import Config

if TYPE_CHECKING:
    from fairgate.probes.calibration import Calibration
    from fairgate.probes.capacity import Workload
    from fairgate.probes.targets import Bounds


@click.command()
@probe_options(seconds=900)
@click.option("--pool", metavar="NAME", help="The pool to measure.  [default: all]")
@click.option(
    "--prompt-tokens",
    type=click.IntRange(1, 2**21),
    default=1024,
    metavar="N",
    show_default=True,
    help="The length of a typical prompt.",
)
@click.option(
    "--output-tokens",
    type=click.IntRange(32, 2**21),
    default=256,
    metavar="N",
    show_default=True,
    help="The length of a typical answer.",
)
def calibrate(
    path: Path,
    max_concurrency: int,
    timeout: int,
    yes: bool,
    as_json: bool,
    pool: str | None,
    prompt_tokens: int,
    output_tokens: int,
) -> None:
    """Measure how many requests a pool runs at once.

    It loads each idle engine until requests wait or are preempted, and prints the capacity to
    configure. It exits with 1 if an engine could not be measured.
    """
    from fairgate.probes import reports
    from fairgate.probes.calibration import Calibration
    from fairgate.probes.capacity import Workload
    from fairgate.probes.targets import Bounds

    config = load_or_exit(path)
    _require_pool(config, pool)
    workload, bounds = Workload(prompt_tokens, output_tokens), Bounds(max_concurrency, timeout)
    calibration = Calibration(config, pool, workload, bounds)
    if not calibration.engines:
        raise click.ClickException(f"no model uses {'that' if pool else 'a'} pool")
    if _give_notice(calibration, workload, bounds):
        confirm("Go on?", yes=yes)

    async def measure() -> None:
        for url in calibration.engines:
            click.echo(f"Measuring {url}", err=True)
            await calibration.measure(url)
        click.echo(err=True)

    run_probes(measure)
    pools = calibration.results()
    ok = all(each.capacity for each in pools)
    if as_json:
        print_json({"ok": ok, "workload": workload, "pools": pools})
    else:
        click.echo("\n".join(line for each in pools for line in reports.pool_lines(each)), nl=False)
    raise SystemExit(int(not ok))


def _require_pool(config: Config, name: str | None) -> None:
    names = [pool.name for pool in config.pool]
    if name is not None and name not in names:
        known = ", ".join(names) or "none"
        raise click.BadParameter(f"no such pool; the pools are: {known}", param_hint="--pool")


def _give_notice(calibration: Calibration, workload: Workload, bounds: Bounds) -> bool:
    """Whether any engine will be loaded."""
    loaded = [group for group in calibration.engines.values() if any(t.is_vllm for t in group)]
    if loaded:
        click.echo(
            f"These engines, if idle, are loaded in turn with up to {bounds.requests:,} requests "
            f"at once for up to {bounds.seconds:g} s.\nEach request has {workload.prompt_tokens:,} "
            f"prompt and {workload.output_tokens:,} output tokens, at the lowest priority.\n"
            "This pushes other prompts out of their caches, and requests that arrive meanwhile "
            "may have to wait.",
            err=True,
        )
        list_engines(loaded)
    return bool(loaded)
