import sys
from pathlib import Path

import click

from . import colleague, owner, routing, shares, step_time
from .setting import report

SCENARIOS = {
    "owner": owner,
    "colleague": colleague,
    "shares": shares,
    "step-time": step_time,
    "routing": routing,
}


@click.command()
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder with the public traces.",
)
@click.option("--only", type=click.Choice(list(SCENARIOS)), multiple=True, help="May be repeated.")
def main(data, only):
    """Replay the fairness scenarios and their controls in virtual time.

    Exits with 1 if a target is missed or a control passes.
    """
    results = [result for name in only or SCENARIOS for result in run(name, data)]
    sys.exit(0 if all(result.as_expected for result in results) else 1)


def run(name, data):
    scenario = SCENARIOS[name]
    print(f"### {name}\n\nTarget: {scenario.TARGET}.\n")
    if missing := [file for file in scenario.FILES if not (data and (data / file).is_file())]:
        print(f"Not run: it needs `--data DIR` with {' and '.join(missing)}.\n")
        return []
    return report(scenario.run(data))


if __name__ == "__main__":
    main()
