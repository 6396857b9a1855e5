"""Which prompts an engine has probably cached, judged by what was sent to it."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from zlib import crc32

MAX_REMEMBERED_BLOCKS = 32_768
MIN_BLOCK_BYTES = 256
# A conversation only grows, so where this many prompts part ways, a common opening ends.
COMMON_FORKS = 8


def prefix_hashes(seed: str, prompt: bytes) -> tuple[int, ...]:
    """One hash per whole block, each covering the seed and everything before it.

    Blocks grow with their offset, so a match is known to 6% and 32 MB is under 200 hashes.
    """
    view, hashes = memoryview(prompt), []
    start, end, value = 0, MIN_BLOCK_BYTES, crc32(seed.encode())
    while end <= len(prompt):
        value = crc32(view[start:end], value)
        hashes.append(value)
        start, end = end, end + max(MIN_BLOCK_BYTES, end // 16)
    return tuple(hashes)


class PrefixMemory:
    def __init__(self) -> None:
        # Least recently sent first, each with how often a new block has followed it.
        self._blocks: OrderedDict[int, int] = OrderedDict()

    def match(self, prefix: Sequence[int]) -> int:
        """How many leading blocks it holds."""
        return bisect_left(prefix, True, key=lambda block: block not in self._blocks)

    def is_common(self, block: int) -> bool:
        """Whether it ends an opening that many different prompts share, like a system prompt."""
        return self._blocks.get(block, 0) >= COMMON_FORKS

    def remember(self, prefix: Sequence[int]) -> None:
        if 0 < (known := self.match(prefix)) < len(prefix):
            self._blocks[prefix[known - 1]] += 1
        # Last block first, so that a prefix is forgotten from its end and `match` can bisect.
        for block in reversed(prefix):
            self._blocks.setdefault(block, 0)
            self._blocks.move_to_end(block)
        while len(self._blocks) > MAX_REMEMBERED_BLOCKS:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()
