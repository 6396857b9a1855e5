import json
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import uvloop

from . import goals, report
from .failure import BenchFailure
from .gateway import Fairgate
from .measure import FULL, QUICK, measure
from .peers import LiteLlm, VllmRouter
from .targets import ROOT, Direct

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
@click.option("--quick", is_flag=True, help="Fewer rounds, for rough figures.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write the results here.")
def main(only, quick, json_file):
    """Measure what the gateway and its peers add to a call to an instant upstream.

    Exits with 1 if a required ratio is missed, and with 2 if the run itself fails.
    """
    # Unwind as for Ctrl-C, so that the children are stopped.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        results = run(only, quick)
    except BenchFailure as failure:
        print(f"\nFailed: {failure}", *getattr(failure, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2)
    print(f"\n{report.render(results)}")
    if json_file:
        print(json.dumps(results, indent=2), file=json_file)
    sys.exit(0 if goals.passed(results["goals"]) else 1)


def run(kinds, quick):
    machine = report.machine()
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        proxies = [kind(Path(scratch)) for kind in kinds]
        versions = {proxy.name: proxy.install() for proxy in proxies}
        direct = stack.enter_context(Direct(Path(scratch)).running(upstream=None))
        # One at a time, so that none slows another's start.
        for proxy in proxies:
            print(f"starting {proxy.name}", file=sys.stderr)
            stack.enter_context(proxy.running(direct.url))
        figures = uvloop.run(measure(direct, proxies, QUICK if quick else FULL))
        for proxy in proxies:
            proxy.audit()
    setting = {"quick": quick, "machine": machine, "versions": versions}
    return setting | {"figures": figures, "goals": goals.judge(figures)}


def scratch_folder():
    # Not the system's temporary folder: that is often in memory, where a journal costs less.
    tools = ROOT / ".tools"
    tools.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="bench-run-", dir=tools)


if __name__ == "__main__":
    main()
