"""`fairgate guard`."""

import click


@click.group()
def guard() -> None:
    """Try a configuration's guardrails."""
