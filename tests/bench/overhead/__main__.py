import json
import sys
from contextlib import ExitStack
from pathlib import Path

import click
import uvloop

from . import goals, report
from .gateway import Fairgate, OtherCheckout
from .measure import FULL, QUICK, measure
from .peers import LiteLlm, VllmRouter
from .running import benchmarking, scratch_folder
from .targets import Direct

PROXIES = {proxy.name: proxy for proxy in (Fairgate, VllmRouter, LiteLlm)}


def choose(context, parameter, value):
    names = {name.strip() for name in value.split(",")} - {Direct.name}
    if not names or not names <= PROXIES.keys():
        raise click.BadParameter(f"name one or more of {', '.join(PROXIES)}")
    return [proxy for name, proxy in PROXIES.items() if name in names]


@click.command()
@click.option(
    "--only",
    default=",".join(PROXIES),
    show_default=True,
    callback=choose,
    metavar="NAMES",
    help="What to measure beside the direct call.",
)
@click.option(
    "--beside",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    multiple=True,
    metavar="CHECKOUT",
    help="Also measure the gateway of this checkout, under its folder's name. May be repeated.",
)
@click.option(
    "--scheduler-class",
    is_flag=True,
    help="The upstream reports that it has the class, so whole answers are not streamed from it.",
)
@click.option("--quick", is_flag=True, help="Fewer rounds, for rough figures.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write the results here.")
def main(only, beside, scheduler_class, quick, json_file):
    """Measure what the gateway and its peers add to a call to an instant upstream.

    Exits with 1 if a target is missed, and with 2 if the run itself fails.
    """
    with benchmarking():
        results = run(only, beside, scheduler_class, quick)
    print(f"\n{report.render(results)}")
    if json_file:
        print(json.dumps(results, indent=2), file=json_file)
    sys.exit(0 if goals.passed(results["goals"]) else 1)


def run(kinds, checkouts, scheduler_class, quick):
    machine = report.machine()
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        proxies = [kind(Path(scratch)) for kind in kinds]
        proxies += [OtherCheckout(Path(scratch), each) for each in checkouts]
        versions = {proxy.name: proxy.install() for proxy in proxies}
        direct = Direct(Path(scratch))
        direct.flags = ["--scheduler-class"] if scheduler_class else []
        stack.enter_context(direct.running(upstream=None))
        # One at a time, so that none slows another's start.
        for proxy in proxies:
            print(f"starting {proxy.name}", file=sys.stderr)
            stack.enter_context(proxy.running(direct.url))
        figures = uvloop.run(measure(direct, proxies, QUICK if quick else FULL))
        for proxy in proxies:
            proxy.audit()
    setting = {"quick": quick, "machine": machine, "versions": versions}
    return setting | {"figures": figures, "goals": goals.judge(figures)}


if __name__ == "__main__":
    main()
