"""The URL of a Valkey server."""

from urllib.parse import unquote, urlsplit

from msgspec import Struct

_TLS = {"valkey": False, "redis": False, "valkeys": True, "rediss": True}
_URL_RULE = "the URL must be valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB], or valkeys:// for TLS"


class Endpoint(Struct, frozen=True):
    """A parsed Valkey URL. Its repr shows nothing, as it holds a password."""

    host: str
    port: int
    db: int
    username: str | None
    password: str | None
    tls: bool

    def __repr__(self) -> str:
        return "Endpoint(...)"


def parse_url(url: str, *, has_ca_file: bool) -> Endpoint:
    """Parses the URL, or raises ValueError.

    The message quotes nothing: a typo can move the password into any part.
    """
    try:
        parts = urlsplit(url)
        port, db, tls = parts.port or 6379, int(parts.path.strip("/") or 0), _TLS[parts.scheme]
    except (KeyError, ValueError):
        raise ValueError(_URL_RULE) from None
    if not parts.hostname or parts.query or parts.fragment or db < 0 or not url.isprintable():
        raise ValueError(_URL_RULE)
    if has_ca_file and not tls:
        raise ValueError("ca_file is set, so the URL must start with valkeys://")
    username, password = (unquote(part or "") or None for part in (parts.username, parts.password))
    return Endpoint(parts.hostname, port, db, username, password, tls)
