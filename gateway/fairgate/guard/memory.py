"""Findings by content hash, so that an agent's history is scanned once. No text is kept."""

import os
from collections.abc import Callable
from hashlib import sha256

from fairgate.guard.scan import Findings

# Of texts and edits together, in each of two generations.
MAX_WEIGHT = 100_000


class Memory:
    """What is used moves to the young generation; when that is full, the old one goes.

    Each step is one dictionary operation, so a large request's thread may use it too.
    """

    def __init__(self) -> None:
        self._secret = os.urandom(16)  # a phone number's plain hash would give it away
        self._young: dict[bytes, Findings] = {}
        self._old: dict[bytes, Findings] = {}
        self._weight = 0

    def keyer(self, *scope: str) -> Callable[[str], bytes]:
        start = sha256(self._secret + repr(scope).encode())

        def key(text: str) -> bytes:
            digest = start.copy()
            digest.update(text.encode())
            return digest.digest()

        return key

    def get(self, key: bytes) -> Findings | None:
        if (findings := self._young.get(key)) is None and (findings := self._old.get(key)):
            self.put(key, findings)
        return findings

    def put(self, key: bytes, findings: Findings) -> None:
        weight = 1 + len(findings.edits) + len(findings.counts)
        if weight > MAX_WEIGHT:
            return
        if self._weight + weight > MAX_WEIGHT:
            self._old, self._young, self._weight = self._young, {}, 0
        self._young[key] = findings
        self._weight += weight
