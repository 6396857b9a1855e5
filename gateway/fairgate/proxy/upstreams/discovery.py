"""Discovers upstreams that come and go with Slurm jobs or pods, in a folder of URLs or by DNS.

Whoever can write there gets prompts and the engines' key, so only addresses within the
configured networks count, and the address that was checked is the one that is connected to.
"""

import socket
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit

from fairgate.infra.config import schema
from fairgate.infra.config.text import Unreadable, decode_text, read_regular
from fairgate.infra.config.values import NAME_PATTERN, parse_base_url

MAX_UPSTREAMS = 1024
MAX_FILE_BYTES = 4096
_NO_SUCH_NAME = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))

# By a file's URL: the resolver's last answer, for when it has none.
_last_answers: dict[str, list[str]] = {}


class DiscoveredUpstream(schema.Upstream, frozen=True, kw_only=True):
    """An upstream that a `discover` block found, with the address that was checked."""

    address: str

    @property
    def engine(self) -> str:
        return f"{super().engine} at {self.address}"


def look_up(settings: schema.Discover) -> tuple[list[DiscoveredUpstream], list[str]]:
    """Returns the upstreams, and a message for each entry that was passed over. Blocks.

    Raises OSError if the source cannot be read, so that a passing fault does not empty the list.
    """
    found: list[DiscoveredUpstream] = []
    problems: list[str] = []
    if settings.dns is not None:
        for address in _resolve(settings.dns):
            if _within(address, settings):
                found.append(
                    _discovered(
                        address.replace(":", "-").strip("-"), settings.dns, address, settings
                    )
                )
            else:
                problems.append(f"{address} is outside the configured networks")
    for path in sorted(settings.folder.iterdir()) if settings.folder else ():
        # Editors and atomic writes leave unfinished files; `.drain` marks a server that is leaving.
        if NAME_PATTERN.fullmatch(path.name) and path.suffix not in (".tmp", ".swp", ".drain"):
            try:
                found.append(_from_file(path, settings))
            except (ValueError, Unreadable) as error:
                problems.append(f"{path}: {error}")
    if len(found) > MAX_UPSTREAMS:
        problems.append(f"only the first {MAX_UPSTREAMS} upstreams are used")
    return found[:MAX_UPSTREAMS], problems


def _from_file(path: Path, settings: schema.Discover) -> DiscoveredUpstream:
    lines = (line.strip() for line in decode_text(read_regular(path, MAX_FILE_BYTES)).splitlines())
    urls = [line for line in lines if line and not line.startswith("#")]
    if len(urls) != 1:
        raise ValueError("expected one line with a URL, like http://gpu01:8000")
    url = parse_base_url(urls[0] if "//" in urls[0] else f"http://{urls[0]}")
    addresses = _resolve_or_recall(url)
    allowed = [address for address in addresses if _within(address, settings)]
    if not allowed:
        raise ValueError(
            "its host is " + ("outside the configured networks" if addresses else "unknown")
        )
    return _discovered(path.name.removesuffix(".url"), url, allowed[0], settings)


def _resolve_or_recall(url: str) -> list[str]:
    """Resolves a URL's host, or gives its last addresses if the resolver fails.

    A file left behind with such a name must not hold up the others.
    """
    if len(_last_answers) > 4 * MAX_UPSTREAMS:
        _last_answers.clear()
    try:
        addresses = _last_answers[url] = _resolve(url)
    except socket.gaierror:
        return _last_answers.get(url, [])
    return addresses


def _resolve(url: str) -> list[str]:
    try:
        answers = socket.getaddrinfo(urlsplit(url).hostname, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in _NO_SUCH_NAME:
            return []
        raise
    return sorted({str(answer[4][0]) for answer in answers}, key=lambda text: (":" in text, text))


def _within(address: str, settings: schema.Discover) -> bool:
    return any(ip_address(address) in ip_network(network) for network in settings.networks)


def _discovered(
    name: str, url: schema.BaseUrl, address: str, settings: schema.Discover
) -> DiscoveredUpstream:
    return DiscoveredUpstream(
        name=name,
        base_url=url,
        address=address,
        kind=settings.kind,
        hosted=False,  # it is within the configured networks
        ca_file=settings.ca_file,
        capacity=settings.capacity,
    )
