"""The options that say which gateway to call, for every command that uses the admin API."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from fairgate.cli.admin.client import Client
from fairgate.cli.options import SECRET_REF, ca_file_option, together, url_option
from fairgate.infra.config.schema import SecretRef

_options = together(
    url_option,
    click.option(
        "--token-file",
        type=SECRET_REF,
        help="Holds an admin token.  [default: $FAIRGATE_TOKEN, or the local master key]",
    ),
    ca_file_option,
    click.option(
        "-c",
        "--config",
        type=Path,
        metavar="FILE",
        help="The local gateway's configuration.  [default: ./gateway.hcl, if it exists]",
    ),
    click.option(
        "--state-dir",
        type=Path,
        metavar="DIR",
        help="The folder of a local gateway without a configuration.  [default: ./.fairgate]",
    ),
    click.option(
        "--timeout",
        type=click.IntRange(1, 3600),
        default=70,  # just above the gateway's own limit, so that its explanation arrives
        metavar="SECONDS",
        show_default=True,
        help="The longest wait for each answer.",
    ),
)


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the connection's options, and passes a `Client` as `admin` in their place."""

    @wraps(command)
    def run(
        url: str | None,
        token_file: SecretRef | None,
        ca_file: Path | None,
        config: Path | None,
        state_dir: Path | None,
        timeout: int,
        **own: Any,
    ) -> None:
        from fairgate.cli.admin.exchange import Connection
        from fairgate.cli.admin.target import find_target

        target = find_target(url, token_file, ca_file, config, state_dir)
        command(admin=Client(Connection(target, timeout)), **own)

    return _options(run)
