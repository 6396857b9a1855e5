"""`fairgate doctor`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fairgate.cli.configuration import load_or_exit
from fairgate.cli.options import confirm
from fairgate.cli.output import print_json
from fairgate.cli.probing import list_engines, probe_options, run_probes

if TYPE_CHECKING:
    from fairgate.probes.doctor import Doctor, Examination
    from fairgate.probes.targets import Bounds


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
        confirm("Go on?", yes=yes)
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
        print_json({"ok": not failed, "gateway": own, "upstreams": done})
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
