"""Which prompts an engine has probably cached, judged by what was sent to it."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from zlib import crc32

MAX_REMEMBERED_BLOCKS = 32_768
MIN_BLOCK_BYTES = 256

# Where the first n blocks end. Blocks grow with their offset, so a match is known to 6% and
# 32 MB is under 200 hashes.
_ENDS = [0]
while _ENDS[-1] < 2**32:
    _ENDS.append(_ENDS[-1] + max(MIN_BLOCK_BYTES, _ENDS[-1] // 16))


def prefix_hashes(seed: str, prompt: bytes) -> tuple[int, ...]:
    """One hash per whole block, each covering the seed and everything before it."""
    view, hashes, value = memoryview(prompt), [], crc32(seed.encode())
    for start, end in pairwise(_ENDS):
        if end > len(prompt):
            break
        value = crc32(view[start:end], value)
        hashes.append(value)
    return tuple(hashes)


def covered_bytes(blocks: int) -> int:
    return _ENDS[min(blocks, len(_ENDS) - 1)]


class PrefixMemory:
    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recently sent first

    def match(self, prefix: Sequence[int]) -> int:
        """How many leading blocks it holds."""
        return bisect_left(prefix, True, key=lambda block: block not in self._blocks)

    def remember(self, prefix: Sequence[int]) -> None:
        # Last block first, so that a prefix is forgotten from its end and `match` can bisect.
        for block in reversed(prefix):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > MAX_REMEMBERED_BLOCKS:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()
