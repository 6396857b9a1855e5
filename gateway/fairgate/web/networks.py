"""Who the client is behind trusted proxies, and which networks may reach which routes."""

from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

MAX_HOPS = 64


@lru_cache(maxsize=4096)
def _parse(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    if isinstance(address, IPv6Address):
        return None if address.scope_id else address.ipv4_mapped or address
    return address


class Networks:
    def __init__(self, cidrs: Iterable[str]) -> None:
        self._networks = [ip_network(cidr) for cidr in cidrs]

    def __contains__(self, text: str) -> bool:
        address = _parse(text)
        return address is not None and any(address in network for network in self._networks)


def forwarded_client(peer: str, header_lines: list[str], proxies: Networks) -> str:
    """Walks X-Forwarded-For from the right, since a client can write anything on the left.

    What cannot be read stops the walk at the last trusted hop.
    """
    client = peer
    for entry in reversed(",".join(header_lines).split(",")[-MAX_HOPS:]):
        if client not in proxies or (address := _parse(entry.strip()[:64])) is None:
            break
        client = str(address)
    return client
