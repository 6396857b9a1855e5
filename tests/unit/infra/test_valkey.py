"""Properties of the reader of Valkey's answers."""

import asyncio
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from fairgate.infra.valkey import Connection, ValkeyError
from tests.support.cutting import CUTS, Socket, cut

BLOBS = st.binary(max_size=12) | st.sampled_from([b"\r\n", b"$-1\r\n", b"a\r\n*2\r\n"])
REFUSAL = "the server refused a command: ERR no"


def array(items):
    return b"*%d\r\n" % len(items) + b"".join(data for data, _ in items), [v for _, v in items]


def bulk(blob):
    return b"$%d\r\n%b\r\n" % (len(blob), blob), blob


# Each is its bytes and its meaning.
VALUES = st.recursive(
    BLOBS.map(bulk)
    | st.integers(-(2**63), 2**63 - 1).map(lambda number: (b":%d\r\n" % number, number))
    | st.sampled_from([(b"+OK\r\n", b"OK"), (b"$-1\r\n", None), (b"*-1\r\n", None)]),
    lambda inner: st.lists(inner, max_size=3).map(array),
    max_leaves=6,
)
ANSWERS = st.lists(VALUES | st.just((b"-ERR no\r\n", REFUSAL)), min_size=1, max_size=4)


def converse(commands, pieces, on_message=None):
    """What each command is answered, if the server sends these pieces and then leaves."""
    heard = []

    async def run():
        connection = Connection(SimpleNamespace(_writer=SimpleNamespace(transport=Socket())), 60)
        connection.on_message = on_message
        for _ in range(commands):
            connection.send("PING", then=heard.append)
        for piece in pieces:
            connection.data_received(piece)
        connection.connection_lost(None)
        await connection.close()

    asyncio.run(run())
    return [str(each) if isinstance(each, ValkeyError) else each for each in heard]


@settings(max_examples=50)
@given(ANSWERS, CUTS)
def test_each_command_gets_its_own_answer_wherever_the_bytes_are_cut(answers, cuts):
    pieces = cut(b"".join(data for data, _ in answers), cuts)
    assert converse(len(answers), pieces) == [meaning for _, meaning in answers]


@settings(max_examples=50)
@given(VALUES, st.integers(0, 400), CUTS)
def test_part_of_an_answer_is_never_taken_for_one(answer, length, cuts):
    pieces = cut(answer[0][: length % len(answer[0])], cuts)
    assert converse(1, pieces) == ["the connection was lost"]


@settings(max_examples=50)
@given(st.lists(st.tuples(BLOBS, VALUES), max_size=3), CUTS)
def test_messages_between_answers_go_to_the_subscriber(turns, cuts):
    stream = b"".join(
        array([bulk(b"message"), bulk(b"channel"), bulk(text)])[0] + answer[0]
        for text, answer in turns
    )
    messages = []
    assert converse(len(turns), cut(stream, cuts), messages.append) == [a[1] for _, a in turns]
    assert messages == [text for text, _ in turns]
