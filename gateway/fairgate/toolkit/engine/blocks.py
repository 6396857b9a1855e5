"""KV blocks and the prefix cache.

A block is empty, private to one sequence, or named by a hash. A named block is shared by every
sequence whose prompt has that prefix. When the last of them lets go it counts as free, but stays
findable until its space is needed: empty blocks are used first, then the longest idle.
"""

from collections import OrderedDict
from collections.abc import Hashable

from fairgate.toolkit.engine.sequence import Sequence


class BlockPool:
    """The blocks of one KV cache, and who holds them."""

    def __init__(self, capacity: int, block_size: int) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self._empty = capacity
        self._holders: dict[Hashable, int] = {}
        self._idle: OrderedDict[Hashable, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self._empty + len(self._idle)

    def idle_hashes(self) -> list[Hashable]:
        """Cached blocks that nobody holds, the next to be evicted first."""
        return list(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def cached_prefix(self, sequence: Sequence) -> list[Hashable]:
        # The last token is always computed, since the next one is sampled from it.
        usable = sequence.hashes[: (sequence.length - 1) // self.block_size]
        for count, name in enumerate(usable):
            if name not in self._holders and name not in self._idle:
                return usable[:count]
        return usable

    def holders(self, name: Hashable) -> int:
        return self._holders.get(name, 0)

    def fits(self, sequence: Sequence) -> bool:
        """Whether all of a waiting sequence would fit."""
        in_use = sum(name in self._holders for name in self.cached_prefix(sequence))
        return self.blocks_for(sequence.length) - in_use <= self.free

    def attach_prefix(self, sequence: Sequence) -> int:
        """Give a sequence the cached start of its prompt, and return its length in tokens."""
        prefix = self.cached_prefix(sequence)
        for name in prefix:
            self._hold(name)
        sequence.blocks = sequence.named = len(prefix)
        return len(prefix) * self.block_size

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for `tokens` in all. If there is none, change nothing and return False."""
        extra = self.blocks_for(tokens) - sequence.blocks
        if extra <= 0:
            return True
        if extra > self.free:
            return False
        for _ in range(extra - self._empty):
            self._idle.popitem(last=False)
        self._empty = max(0, self._empty - extra)
        sequence.blocks += extra
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Enter the whole blocks among a sequence's first `tokens` in the cache."""
        for name in sequence.hashes[sequence.named : tokens // self.block_size]:
            if name in self._holders or name in self._idle:
                self._empty += 1  # computed twice; one copy is enough
            self._hold(name)
            sequence.named += 1

    def release(self, sequence: Sequence) -> None:
        self._empty += sequence.blocks - sequence.named
        # Last block first, so that eviction shortens a prefix instead of cutting off its root.
        for name in reversed(sequence.hashes[: sequence.named]):
            self._holders[name] -= 1
            if not self._holders[name]:
                del self._holders[name]
                self._idle[name] = None
        sequence.blocks = sequence.named = 0

    def _hold(self, name: Hashable) -> None:
        self._idle.pop(name, None)
        self._holders[name] = self._holders.get(name, 0) + 1
