"""`fairgate import`. Imports wait until it runs."""

from pathlib import Path

import click

from fairgate.cli.configuration import DEFAULT_CONFIG


@click.command("import")
@click.argument("product", type=click.Choice(["litellm", "llmgate"]))
@click.argument("source", type=Path, metavar="FILE")
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="FILE",
    default=DEFAULT_CONFIG,
    show_default=True,
    help="The configuration to write. It must not exist.",
)
def import_config(product: str, source: Path, output: Path) -> None:
    """Write a configuration from LiteLLM's or LLMGate's, and list what is not carried over."""
    from fairgate.cli.importing_run import run

    run(product, source, output)
