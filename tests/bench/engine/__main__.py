import sys
import tempfile
from pathlib import Path

import click

from tests.bench.fairness.setting import report

from . import real, simulated


@click.command()
@click.option("--vllm", is_flag=True, help="Run on a real vLLM on the CPU, not the simulated one.")
@click.option(
    "--control",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="With --vllm: another fairgate_scheduler.py as the control, in place of stock vLLM.",
)
def main(vllm, control):
    """Measure what an owner gets beside other tenants' long prompts, each case with a control.

    Exits with 1 if a target is missed or a control passes.
    """
    with tempfile.TemporaryDirectory() as folder:
        results = report(real.run(Path(folder), control) if vllm else simulated.run(Path(folder)))
    sys.exit(0 if all(result.as_expected for result in results) else 1)


if __name__ == "__main__":
    main()
