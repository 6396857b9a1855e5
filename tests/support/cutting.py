"""For properties of parsers: a network that cuts bytes anywhere."""

from itertools import pairwise

from hypothesis import strategies as st

CUTS = st.lists(st.integers(0, 400), max_size=6) | st.just(range(400))


def cut(data, places):
    """Never an empty piece, which no socket delivers."""
    edges = sorted({0, len(data), *(place % (len(data) + 1) for place in places)})
    return [data[start:end] for start, end in pairwise(edges)]


class Socket:
    """Stands in for asyncio's transport, and drops what is written."""

    aborted = False

    def abort(self):
        self.aborted = True

    def is_closing(self):
        return self.aborted

    def _ignore(self, *_):
        pass

    write = writelines = resume_reading = set_protocol = _ignore
