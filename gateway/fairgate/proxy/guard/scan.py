"""One text on its way through the finders. A whole text is a stream of one piece.

The finders read it with every escape decoded. But in `C:\\npm_…` or in a password, a backslash is
no escape, so secrets are also sought in the text as it is written.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fairgate.proxy.guard.escapes import View, finished
from fairgate.proxy.guard.json_masking import OPENERS, Edit, Layout, merged
from fairgate.proxy.guard.plans import Checks
from fairgate.wire.contracts.guardrails import CONTEXT_CHARS, Found, Text

MAX_UNSETTLED = 64 * 1024

# `password=[PASSWORD_1]` hides nothing more by being masked again.
_MASK = re.compile(r"\[[A-Z][A-Z_]{1,31}(?:_[0-9]{1,6})?\]")

Counts = tuple[tuple[tuple[str, str], int], ...]  # by guardrail and category


class Findings(NamedTuple):
    """It holds no text, and so may be cached."""

    edits: tuple[Edit, ...] = ()
    counts: Counts = ()


CLEAN = Findings()


class _Lens:
    def __init__(self, layers: int | None) -> None:
        self.layers = layers
        self.cursor = 0  # in the held text
        self.context = ""

    def ask(self, text: str, *, growing: bool) -> Text:
        self.view = View(text[self.cursor :], self.layers)
        self.asked = Text(self.context + self.view.text, len(self.context), growing)
        return self.asked

    def hear(self, found: Found) -> list[Edit]:
        asked, cursor, origin = self.asked, self.cursor, self.view.origin
        spans = [
            Edit(
                cursor + origin(span.start - asked.start),
                cursor + origin(span.end - asked.start),
                span.guardrail,
                span.category,
            )
            for span in found.spans
            if not _MASK.fullmatch(asked.text, span.start, span.end)
        ]
        self.cursor += origin(found.settled - asked.start)
        del self.view  # its offsets can be many times the text
        self.context = asked.text[max(0, found.settled - CONTEXT_CHARS) : found.settled]
        return spans


class Scan:
    """Add to `held`, then `ask` the finders and `hear` them. Again, until `closed`."""

    def __init__(self, checks: Checks, text: str = "", *, closed: bool = False) -> None:
        self.held = text
        self.closed = closed
        self._checks = checks
        self._lenses = [_Lens(None), _Lens(0)] if checks.secrets else [_Lens(None)]
        self._opened = False
        self._layout = Layout()
        self._spans: list[Edit] = []  # found, but not yet released
        self._begun: list[Edit] = []  # counted, and released in part

    def ask(self) -> list[Text]:
        if not self._opened and (first := self.held.lstrip()[:1]):
            self._opened = True
            if len(self._lenses) > 1:
                self._lenses[1].layers = int(first in OPENERS)
        text = self.held if self.closed else self.held[: finished(self.held)]
        asked = [lens.ask(text, growing=not self.closed) for lens in self._lenses]
        return asked[:1] if asked[0] == asked[-1] else asked

    def hear(self, found: Sequence[Found]) -> tuple[str, Findings]:
        """The text that can now be released, and what was found in it."""
        self._spans += self._lenses[0].hear(found[0])
        for lens in self._lenses[1:]:
            self._spans += [s for s in lens.hear(found[-1]) if s.guardrail in self._checks.secrets]
        if self.closed and not self._spans and not self._begun:
            text, self.held = self.held, ""
            return text, CLEAN
        self._spans.sort(key=lambda span: span.start)
        end = min(lens.cursor for lens in self._lenses)
        for span in reversed(self._spans):
            if span.start < end < span.end:
                end = span.start
        treatment = self._checks.treatment
        masks = [s for s in self._spans if treatment(s.guardrail, s.category) == "mask"]
        masks = self._begun + merged((s for s in masks if s.start < end), self._checks.rank)
        end, edits = self._layout.fit(self.held[:end], masks, last=self.closed)
        findings = Findings(tuple(edits), _counted([s for s in self._spans if s.start < end]))
        self._begun = [_moved(span, end) for span in masks if span.start < end < span.end]
        self._spans = [_moved(span, end) for span in self._spans if span.start >= end]
        for lens in self._lenses:
            lens.cursor -= end
        text, self.held = self.held[:end], self.held[end:]
        return text, findings


def _moved(span: Edit, by: int) -> Edit:
    return span._replace(start=span.start - by, end=span.end - by)


def _counted(spans: list[Edit]) -> Counts:
    counts: Counter[tuple[str, str]] = Counter()
    ends: dict[tuple[str, str], int] = {}
    for span in spans:
        kind = span.guardrail, span.category
        if span.start >= ends.get(kind, 0):  # both lenses may have seen it
            counts[kind] += 1
            ends[kind] = span.end
    return tuple(counts.items())
