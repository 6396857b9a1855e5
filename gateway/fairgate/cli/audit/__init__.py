"""`fairgate audit`. Commands import what they need when they run."""

import click

from fairgate.cli.audit.keys import keygen, pubkey
from fairgate.cli.audit.listing import list_entries
from fairgate.cli.audit.verify import verify


@click.group(commands=[list_entries, verify, keygen, pubkey])
def audit() -> None:
    """Read and verify the audit log, and make its signing key."""
