import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairgate.wire.sse import EventSplitter, EventTooLarge

PIECES = [
    b"data: {}",
    b"data:",
    b"event: e",
    b": note",
    b"id: 1",
    b"\n",
    b"\r",
    b"\r\n",
    b"\xc3",
    b"",
]


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=40))
def test_cutting_never_changes_the_events(pieces):
    stream = b"".join(pieces)
    whole = EventSplitter(10_000).feed(stream)
    for cuts in (pieces, [bytes([byte]) for byte in stream]):
        splitter = EventSplitter(10_000)
        assert [event for cut in cuts for event in splitter.feed(cut)] == whole


@pytest.mark.parametrize("end", [b"\n", b"\r", b"\r\n"])
def test_fields_comments_and_line_ends(end):
    stream = b': hi\n\nid: 1\nevent:a\ndata:{"x":\ndata: 1}\n\n\n\ndata: 2\n\ndata: unfinished\n'
    events = EventSplitter(100).feed(stream.replace(b"\n", end))
    assert events == [(b"a", b'{"x": 1}'), (b"", b"2")]


def test_the_limit_is_per_event():
    assert len(EventSplitter(20).feed(b"data: 1\n\n" * 100)) == 100
    with pytest.raises(EventTooLarge):
        EventSplitter(20).feed(b"data: " + b"x" * 20 + b"\n\n")
    splitter = EventSplitter(20)
    splitter.feed(b"data: " + b"x" * 10)
    with pytest.raises(EventTooLarge):
        splitter.feed(b"x" * 10)
