"""Cuts listings into pages. A page's `next` is the following page's `after`."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from fairgate.infra.store import storable
from fairgate.wire.admin.fields import Page
from fairgate.wire.errors import invalid

T = TypeVar("T")


def window(page: Page) -> tuple[str | None, int]:
    """Returns where to start and how many to read: one more than fits, to see if more follow."""
    if page.after and not storable(page.after):
        raise invalid("after", "'after' must be the 'next' of an earlier page.")
    return page.after, page.limit + 1


def cut(page: Page, found: Sequence[T], position: Callable[[T], str]) -> tuple[list[T], str | None]:
    """Returns the page and its `next`, from what was read through `window`."""
    shown = list(found[: page.limit])
    return shown, position(shown[-1]) if len(found) > page.limit else None


def pick(
    page: Page, things: Iterable[T], position: Callable[[T], str]
) -> tuple[list[T], str | None]:
    """Returns the page and its `next`, from all there is."""
    later = [thing for thing in things if position(thing) > (page.after or "")]
    return cut(page, sorted(later, key=position), position)
