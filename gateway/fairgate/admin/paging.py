"""Listings come in pages. A page's `next` is the following page's `after`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from fairgate.store import storable
from fairgate.wire.errors import invalid

MAX_PAGE = 1000

T = TypeVar("T")


class Page(Struct, frozen=True, kw_only=True):
    after: Annotated[str, Meta(max_length=1024)] | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = MAX_PAGE

    @property
    def window(self) -> tuple[str | None, int]:
        """Where to start and how many to read: one more than fits, to see if a page follows."""
        if self.after and not storable(self.after):
            raise invalid("after", "'after' must be the 'next' of an earlier page.")
        return self.after, self.limit + 1

    def cut(self, found: Sequence[T], position: Callable[[T], str]) -> tuple[list[T], str | None]:
        """The page and its `next`, from what was read through `window`."""
        page = list(found[: self.limit])
        return page, position(page[-1]) if len(found) > self.limit else None

    def pick(self, things: Iterable[T], position: Callable[[T], str]) -> tuple[list[T], str | None]:
        """The page and its `next`, from all there is."""
        later = [thing for thing in things if position(thing) > (self.after or "")]
        return self.cut(sorted(later, key=position), position)
