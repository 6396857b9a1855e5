"""What a gateway and its child sidecar tell each other, one JSON line at a time.

A child gets its configuration on standard input, at the start and at each reload, and answers each
on standard output. So it runs on what the gateway runs on, whatever the file says by then, and the
end of its input tells it that the gateway has gone.
"""

from msgspec import Raw, Struct


class ChildConfig(Struct):
    """A line from the gateway: the configuration to run on."""

    config: Raw  # with references to secrets, never their values
    token: str
    instance: int


class ChildReply(Struct):
    """A line from the child: where it listens, or why it cannot run on the configuration."""

    url: str = ""
    error: str = ""
