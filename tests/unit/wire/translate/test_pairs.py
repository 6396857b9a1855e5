"""Every client API on every provider, read by the clients' own SDKs."""

import itertools
import json

import pytest
from openai.types import Completion

from fairgate.wire import translate
from fairgate.wire.call import Call
from fairgate.wire.endpoints import ENDPOINTS
from fairgate.wire.json import encode
from tests.support.providers import ANSWER, ARGUMENTS, FAKES, PREAMBLE, THOUGHT, VECTOR, talk

APIS = ("chat", "messages", "responses")
pairs = pytest.mark.parametrize(("api", "kind"), list(itertools.product(APIS, FAKES)))
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def clients():
    return talk.Clients()


def new_fake(kind):
    fake = FAKES[kind]()
    fake.reasoning_field, fake.takes_placeholder = "reasoning_content", False
    return fake


def through(fake):
    def serve(api, fields):
        answer, usage, events = talk.exchange(fake, api, fields)
        assert usage == fake.usage
        return events or answer

    return serve


def counts_of(api, usage):
    if api == "messages":
        cache = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
        return usage["input_tokens"] + sum(cache), usage["output_tokens"], *cache
    read, written = ("prompt", "completion") if api == "chat" else ("input", "output")
    details = usage[f"{read}_tokens_details"]
    cache = details["cached_tokens"], details["cache_write_tokens"]
    return usage[f"{read}_tokens"], usage[f"{written}_tokens"], *cache


def ending_of(api, answer):
    return (
        answer["choices"][0]["finish_reason"]
        if api == "chat"
        else answer.get("stop_reason") or answer["status"]
    )


@pairs
@either_way
def test_two_turns_with_reasoning_and_parallel_tools(clients, api, kind, stream):
    fake = new_fake(kind)
    clients.serve = through(fake)
    fields = talk.opening(api, name="9.weather/now")
    first = clients.ask(api, fields, stream).to_dict(warnings=False)
    calls = talk.calls_of(api, first)
    assert [call[1:] for call in calls] == [("9.weather/now", each) for each in ARGUMENTS]
    assert len({call[0] for call in calls}) == 2
    assert talk.texts_of(api, first) == (PREAMBLE, THOUGHT)
    assert ending_of(api, first) == {"chat": "tool_calls", "messages": "tool_use"}.get(
        api, "completed"
    )

    second = clients.ask(api, talk.continued(api, fields, first), stream).to_dict(warnings=False)
    assert talk.texts_of(api, second)[0] == ANSWER
    assert ending_of(api, second) == {"chat": "stop", "messages": "end_turn"}.get(api, "completed")
    usage = fake.usage
    for answer in (first, second):
        assert answer["model"] == "public-name"
        assert counts_of(api, answer["usage"]) == (100, 20, usage.cached, usage.cache_write)
    sent = fake.seen[-1].body.decode()
    assert not translate.has_marks(sent.encode())
    if kind == "anthropic":
        assert fake.sign(THOUGHT) in sent
        assert "thinking" in json.loads(sent)
    elif kind != "gemini" and (api, kind) != ("chat", "openai"):  # which is never translated
        assert THOUGHT in sent


@pairs
def test_a_stream_cut_at_every_byte_gives_the_same_events(api, kind):
    fake = new_fake(kind)
    made = translate.plan(api, talk.opening(api) | {"stream": True}, talk.target(kind))
    reply = talk.send(fake, made)
    bytewise = talk.read_all(talk.open_stream(made), (bytes([byte]) for byte in reply.body))
    assert talk.plain(bytewise) == talk.plain(talk.read_all(talk.open_stream(made), [reply.body]))


@pairs
def test_events_are_what_a_native_reader_hands_on(api, kind):
    _, usage, events = talk.exchange(new_fake(kind), api, talk.opening(api) | {"stream": True})
    settings = dict.fromkeys(Call.__struct_fields__, 1) | {"model": "public-name"}
    reader = next(each for each in ENDPOINTS if each.name == api).reader(Call(**settings))
    assert [reader.read(name, encode(members)) for name, members in events] == events
    assert reader.usage() == usage


@pairs
def test_streamed_and_whole_answers_are_equal(api, kind):
    fake, fields = new_fake(kind), talk.opening(api)
    whole, streamed = (talk.exchange(fake, api, fields | {"stream": s})[:2] for s in (False, True))
    # Anthropic's stream spaces the arguments as the model did.
    assert repr(whole).replace(" ", "") == repr(streamed).replace(" ", "")


@pairs
@either_way
def test_a_call_without_arguments_has_an_empty_object(api, kind, stream):
    fake = new_fake(kind)
    fake.calls = [("weather", {}), ("weather", {})]
    answer, _, _ = talk.exchange(fake, api, talk.opening(api) | {"stream": stream})
    assert [call[2] for call in talk.calls_of(api, answer)] == [{}, {}]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_arguments_are_relayed_piece_by_piece(api, kind):
    made = translate.plan(api, talk.opening(api) | {"stream": True}, talk.target(kind))
    stream = talk.open_stream(made)
    pieces = talk.send(new_fake(kind), made).pieces
    relayed = [str(talk.plain(stream.feed(piece))) for piece in pieces]
    first_thirds = [n for n, piece in enumerate(pieces) if b"city" in piece]
    assert len(first_thirds) == 2
    assert all("city" in relayed[n] for n in first_thirds)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FAKES, FAKES)))
@pytest.mark.parametrize("api", APIS)
def test_a_fallback_never_replays_another_issuers_state(api, first, second):
    one, other, fields = new_fake(first), FAKES[second](), talk.opening(api)
    answer, _, _ = talk.exchange(one, api, fields, issuer="vertex")
    fields = talk.continued(api, fields, answer)
    answer, _, _ = talk.exchange(other, api, fields, issuer="studio")
    assert talk.texts_of(api, answer)[0] == ANSWER
    for state in (one.sign(THOUGHT), one.sign("call"), "fg1.", "fg1_"):
        assert state not in other.seen[-1].body.decode()


@pytest.mark.parametrize("kind", ["anthropic", "gemini", "ollama"])
@either_way
def test_completions(kind, stream):
    answer, _, _ = talk.exchange(
        new_fake(kind), "completions", talk.hello("completions", stream=stream)
    )
    assert Completion.model_validate(answer).choices[0].text == ANSWER


@pytest.mark.parametrize("kind", ["gemini", "ollama"])
@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings(kind, encoding):
    fake, clients = new_fake(kind), talk.Clients()
    clients.serve = lambda api, fields: talk.exchange(fake, api, fields)[0]
    clients.openai._strict_response_validation = False  # its type has no base64
    answer = clients.openai.embeddings.create(model="m", input=["a", "b"], dimensions=3, **encoding)
    assert [(item.index, item.embedding) for item in answer.data] == [(0, VECTOR), (1, VECTOR)]
    assert (answer.model, answer.usage.prompt_tokens) == ("public-name", 100)
    assert b"imension" in fake.seen[0].body
