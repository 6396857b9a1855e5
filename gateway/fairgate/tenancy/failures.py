"""Limits how many different wrong secrets a client network may try in a minute.

A secret counts once however often it comes, because many users can share an address, and one
script with an old key must not lock out the rest. A network's minute starts at its first failure.
"""

import ipaddress
from collections import OrderedDict

from msgspec import Struct

WINDOW_SECONDS = 60.0
# Over all networks. Past it the oldest network is forgotten early.
MAX_REMEMBERED = 100_000


class _Window(Struct):
    ends: float
    digests: set[bytes]


class FailureLimit:
    def __init__(self, per_minute: int) -> None:
        self.per_minute = per_minute
        # Oldest first, which is also the order in which they end.
        self._windows: OrderedDict[str, _Window] = OrderedDict()
        self._remembered = 0

    def wait(self, address: str, now: float) -> float:
        """Seconds until this address may try another secret; 0 when it may now."""
        self._expire(now)
        window = self._windows.get(network_of(address)) if self._windows else None
        return window.ends - now if window and 0 < self.per_minute <= len(window.digests) else 0.0

    def count(self, address: str, digest: bytes, now: float) -> bool:
        """Note a wrong secret. False if it is a new one and the network has none left."""
        if not self.per_minute:
            return True
        self._expire(now)
        window = self._windows.setdefault(network_of(address), _Window(now + WINDOW_SECONDS, set()))
        if digest not in window.digests and len(window.digests) < self.per_minute:
            window.digests.add(digest)
            self._remembered += 1
        return digest in window.digests

    def _expire(self, now: float) -> None:
        while self._windows:
            oldest = next(iter(self._windows.values()))
            if oldest.ends > now and self._remembered <= MAX_REMEMBERED:
                return
            self._windows.popitem(last=False)
            self._remembered -= len(oldest.digests)


def network_of(address: str) -> str:
    """An IPv4 address stands for itself. One IPv6 host commonly has a whole /64 to pick from."""
    if ":" not in address:
        return address
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped) if parsed.ipv4_mapped else f"{int(parsed) >> 64:x}/64"
