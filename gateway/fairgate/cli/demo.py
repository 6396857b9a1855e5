"""`fairgate demo`: the real gateway, a simulated engine, and two institutions taking turns."""

import click

from fairgate.cli.options import ADDRESS, Real
from fairgate.infra.config.schema import Address


@click.command()
@click.option("--listen", type=ADDRESS, help="[default: 127.0.0.1:8080, or a free port]")
@click.option("--seconds", type=Real(0, min_open=True), help="Stop after this long.")
@click.option("--traffic/--no-traffic", default=True, help="Play the two institutions' load.")
def demo(listen: Address | None, seconds: float | None, traffic: bool) -> None:
    """Try Fairgate on a simulated engine. Needs no GPU, and keeps nothing."""
    from fairgate.cli.running import explain_failures
    from fairgate.toolkit.demo.run import run_demo

    with explain_failures():
        run_demo(listen, seconds, traffic)
