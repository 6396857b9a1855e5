"""A table for `str.translate` that is filled as characters are met."""

from collections.abc import Callable

MAX_REMEMBERED = 65_536


class Folding(dict[int, str]):
    def __init__(self, fold: Callable[[str], str]) -> None:
        self._fold = fold

    def __missing__(self, code: int) -> str:
        folded = self._fold(chr(code))
        if len(self) < MAX_REMEMBERED:
            self[code] = folded
        return folded
