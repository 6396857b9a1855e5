import sys
from pathlib import Path

import click

from . import colleague, owner, routing, shares

SCENARIOS = {"owner": owner, "colleague": colleague, "shares": shares, "routing": routing}
VERDICTS = {
    ("target", True): "met",
    ("target", False): "**MISSED**",
    ("control", True): "**CONTROL PASSES**",
    ("control", False): "control fails",
    ("aside", True): "not required (holds)",
    ("aside", False): "not required (fails)",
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
    results = [result for name in only or SCENARIOS for result in report(name, data)]
    sys.exit(0 if all(result.as_expected for result in results) else 1)


def report(name, data):
    scenario = SCENARIOS[name]
    print(f"### {name}\n\nTarget: {scenario.TARGET}.\n")
    print("| Case | Measured | Verdict |\n|---|---|---|")
    if missing := [file for file in scenario.FILES if not (data and (data / file).is_file())]:
        print(f"| all | needs `--data DIR` with {' and '.join(missing)} | not run |")
    else:
        for result in scenario.run(data):
            verdict = VERDICTS[result.role, result.holds]
            print(f"| {result.case} | {result.figures} | {verdict} |", flush=True)
            yield result
    print()


if __name__ == "__main__":
    main()
