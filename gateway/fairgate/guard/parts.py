"""Values that are cut between the text parts of one message.

Some chat templates put nothing between the parts, and others a line break. So the parts are
searched both one by one and joined, and each piece of a value is masked in its own part.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from fairgate.guard.layout import Edit, fitted
from fairgate.guard.scan import Findings
from fairgate.guard.slots import Slot

# Joining glues a neighbouring word to a value that is whole. So little is no piece of it.
MAX_GLUED_CHARS = 16


def add_joined(found: dict[Slot, Findings], parts: Sequence[Slot], joined: Findings) -> None:
    """Adds to the findings of `parts` what only their joined text shows."""
    starts = list(accumulate((len(part.text) for part in parts), initial=0))
    hidden = bytearray(starts[-1])
    uncounted = Counter(dict(joined.counts))
    for part, start in zip(parts, starts, strict=False):
        uncounted.subtract(dict(found[part].counts))
        for edit in found[part].edits:
            hidden[start + edit.start : start + edit.end] = b"\1" * (edit.end - edit.start)
    pieces: dict[Slot, list[Edit]] = {}
    for edit in joined.edits:
        left = hidden.count(0, edit.start, edit.end)
        if left > MAX_GLUED_CHARS or left == edit.end - edit.start:
            for index in range(bisect_right(starts, edit.start) - 1, bisect_left(starts, edit.end)):
                part, start = parts[index], starts[index]
                piece = edit._replace(start=edit.start - start, end=edit.end - start)
                pieces.setdefault(part, []).append(piece)
    for part, spans in pieces.items():
        found[part] = found[part]._replace(edits=fitted(part.text, [*found[part].edits, *spans]))
    first = found[parts[0]]
    found[parts[0]] = first._replace(counts=(*first.counts, *(+uncounted).items()))
