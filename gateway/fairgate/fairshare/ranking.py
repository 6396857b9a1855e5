"""A priority queue whose items can change their rank or leave, all in logarithmic time."""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
Rank = tuple[float, ...]


class Ranking(Generic[T]):
    """The smallest rank is first; among equals, the one that has had its rank longest."""

    def __init__(self) -> None:
        # An outdated entry stays in the heap until it surfaces or the heap is rebuilt.
        self._heap: list[tuple[Rank, int, T]] = []
        self._current: dict[T, tuple[Rank, int, T]] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._current)

    def __contains__(self, item: T) -> bool:
        return item in self._current

    def put(self, item: T, rank: Rank) -> None:
        if item in self._current and self._current[item][0] == rank:
            return
        entry = self._current[item] = (rank, next(self._serials), item)
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._current) + 16:
            self._heap = list(self._current.values())
            heapify(self._heap)

    def discard(self, item: T) -> None:
        self._current.pop(item, None)

    def first(self) -> T:
        while self._current.get(self._heap[0][2]) is not self._heap[0]:
            heappop(self._heap)
        return self._heap[0][2]
