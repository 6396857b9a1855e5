"""How a connection pairs answers with commands, against a scripted server."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from redis import asyncio as redis

from fairgate.infra.valkey import Connection, ValkeyError
from tests.support.cutting import CUTS, cut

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


@asynccontextmanager
async def connected(commands, pieces):
    """A connection to a server that waits for that many PINGs, sends the pieces, and leaves."""
    clients = []

    async def serve(reader, writer):
        clients.append(writer)
        for _ in range(commands):
            await reader.readuntil(b"PING\r\n")
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]
        client = redis.Connection(
            host="127.0.0.1", port=port, protocol=2, driver_info=None, socket_timeout=None
        )
        await client.connect()
        yield (connection := Connection(client, 60))
        await connection.close()
    assert len(clients) == 1, "it connected again"


def converse(commands, pieces, on_message=None):
    """What each command is answered, if the server sends these pieces and then leaves."""
    heard = []

    async def run():
        async with connected(commands, pieces) as connection:
            connection.on_message = on_message
            for _ in range(commands):
                connection.send("PING", then=heard.append)
            await connection.ended

    asyncio.run(run())
    return [str(each) if isinstance(each, ValkeyError) else each for each in heard]


@settings(max_examples=50, deadline=None)
@given(ANSWERS, CUTS)
def test_each_command_gets_its_own_answer_wherever_the_bytes_are_cut(answers, cuts):
    pieces = cut(b"".join(data for data, _ in answers), cuts)
    assert converse(len(answers), pieces) == [meaning for _, meaning in answers]


@settings(max_examples=50, deadline=None)
@given(VALUES, st.integers(0, 400), CUTS)
def test_part_of_an_answer_is_never_taken_for_one(answer, length, cuts):
    pieces = cut(answer[0][: length % len(answer[0])], cuts)
    assert converse(1, pieces) == ["the connection was lost"]


@settings(max_examples=50, deadline=None)
@given(st.lists(st.tuples(BLOBS, VALUES), max_size=3), CUTS)
def test_messages_between_answers_go_to_the_subscriber(turns, cuts):
    stream = b"".join(
        array([bulk(b"message"), bulk(b"channel"), bulk(text)])[0] + answer[0]
        for text, answer in turns
    )
    messages = []
    assert converse(len(turns), cut(stream, cuts), messages.append) == [a[1] for _, a in turns]
    assert messages == [text for text, _ in turns]


def test_a_refusal_keeps_its_code():
    texts = ["OOM no room", "MISCONF no disk", "LOADING not yet"]
    heard = converse(3, [f"-{text}\r\n".encode() for text in texts])
    assert heard == [f"the server refused a command: {text}" for text in texts]


async def test_a_lost_connection_is_not_made_again():
    async with connected(1, []) as connection:
        connection.send("PING")
        while not connection.ended.done():
            connection.send("ECHO", "more")
            await asyncio.sleep(0)
        with pytest.raises(ValkeyError, match="was lost"):
            await connection.call("PING")


async def test_a_callback_that_raises_is_logged_and_fails_the_other_commands(caplog):
    async with connected(2, [b"+PONG\r\n" * 2]) as connection:
        connection.send("PING", then=lambda _: 1 / 0)
        with pytest.raises(ValkeyError, match="could not be handled"):
            await connection.call("PING")
    assert "ZeroDivisionError" in caplog.text
