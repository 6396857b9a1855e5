"""`fairgate import`, which writes a configuration from another gateway's."""

import os
from pathlib import Path

import click

from fairgate.cli.configuration import DEFAULT_CONFIG, command_line, write_config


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
    from fairgate.toolkit.importing.convert import convert

    if os.path.lexists(output):
        raise click.ClickException(f"{output} already exists; name another file with -o")
    done = convert(product, source, output.parent, lambda command: command_line(command, output))
    write_config(output, done.text, done.secrets)
    click.echo("\n".join([f"Wrote {output}", *done.report]))
