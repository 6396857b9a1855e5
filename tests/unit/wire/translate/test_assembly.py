"""Folding events into an answer and back, on a real vLLM's captures; and the compact API."""

import pytest

from fairgate.wire import translate
from fairgate.wire.call import Call
from fairgate.wire.endpoints import ENDPOINTS
from fairgate.wire.errors import ApiError
from fairgate.wire.sse import EventSplitter
from fairgate.wire.translate.events import as_event, as_plain
from fairgate.wire.usage import Usage
from tests.support import captures
from tests.support.providers import ARGUMENTS, FAKES, PREAMBLE, talk
from tests.support.wire import data_of

CALL = Call(**dict.fromkeys(Call.__struct_fields__, 1) | {"model": "smol", "sequences": 2})


def replayed(api, answer):
    assert translate.reusable(api, answer)
    return talk.assembled(api, translate.replay(api, answer, wants_usage=True), Usage())


def recorded(name):
    api = name.partition("-")[0]
    reader = next(each for each in ENDPOINTS if each.name == api).reader(CALL)
    pairs = EventSplitter(1 << 20).feed(captures.load(name).response.body)
    return api, [event for pair in pairs if (event := reader.read(*pair))], reader.usage()


@pytest.mark.parametrize(
    "name",
    [
        "chat",
        "chat-n2",
        "chat-tool",
        "completions",
        "messages",
        "messages-tool",
        "responses",
        "responses-tool",
    ],
)
def test_a_whole_answer_loses_nothing(name):
    api, answer = name.partition("-")[0], captures.load(name).response.json()
    assert replayed(api, answer) == answer


@pytest.mark.parametrize(
    "name",
    [
        "chat-n2-stream-continuous-usage",
        "chat-stream-cached",
        "chat-tool-stream",
        "completions-stream",
        "messages-stream-cached",
        "messages-tool-stream",
        "responses-tool-stream",
        "responses-stream-truncated",
    ],
)
def test_a_stream_loses_nothing(name):
    api, events, usage = recorded(name)
    answer = talk.assembled(api, events, usage)
    endpoint = next(each for each in ENDPOINTS if each.name == api)
    assert usage.estimated or endpoint.usage(as_event(answer)[1]["usage"]) == usage
    assert replayed(api, answer) == answer
    assert talk.assembled(api, events[:2], usage) is None
    if "tool" in name:
        assert talk.calls_of(api, answer)[0][1:] == ("get_weather", {"city": "Paris"})


def test_choices_are_kept_apart_with_their_logprobs():
    def chunk(index, text, finish=None):
        choice = {"index": index, "delta": {"content": text}, "finish_reason": finish}
        return as_event({"choices": [choice | {"logprobs": {"content": [{"token": text}]}}]})

    events = [chunk(1, "a"), chunk(0, "b"), chunk(1, "c", "length"), chunk(0, "d", "stop")]
    answer = talk.assembled("chat", events, Usage(3, 4))
    assert [choice["message"]["content"] for choice in answer["choices"]] == ["bd", "ac"]
    assert answer["choices"][1]["logprobs"] == {"content": [{"token": "a"}, {"token": "c"}]}
    assert answer["usage"]["total_tokens"] == 7
    assert replayed("chat", answer) == answer


def test_citations_and_blocks_of_other_kinds_are_kept():
    text = {"type": "text", "text": "a", "citations": [{"cited_text": "b"}, {"cited_text": "c"}]}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}
    answer = captures.load("messages").response.json()
    answer["content"] = [{"type": "redacted_thinking", "data": "x"}, search, text]
    assert replayed("messages", answer) == answer


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_the_sdks_read_a_replay(api):
    answer, _, _ = talk.exchange(FAKES["anthropic"](), api, talk.opening(api))
    clients = talk.Clients()
    clients.serve = lambda *_: translate.replay(api, answer, wants_usage=True)
    read = clients.ask(api, talk.hello(api), stream=True).to_dict(warnings=False)
    assert talk.calls_of(api, read) == talk.calls_of(api, answer)
    assert talk.texts_of(api, read) == talk.texts_of(api, answer)
    assert replayed(api, answer) == answer


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_what_is_misshapen_is_not_kept(api):
    odd = {
        "type": "content_block_delta",
        "choices": [1],
        "content": 1,
        "output": [1],
        "status": "completed",
    }
    assert talk.assembled(api, [as_event(odd)], Usage()) is None
    assert not translate.reusable(api, odd)


def test_the_compact_api():
    fake, fields = FAKES["ollama"](), talk.hello("chat", tools=[talk.tool("chat")])
    whole = translate.compact_answer(talk.exchange(fake, "chat", fields)[0], "local")
    assert talk.calls_of("chat", {"choices": [{"message": whole}]})[1][2] == ARGUMENTS[1]
    assert (whole.pop("content"), whole["model"], whole["provider"]) == (
        PREAMBLE,
        "public-name",
        "local",
    )
    assert whole["usage"] == {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}

    fields = translate.compact_request(fields | {"stream": True})
    assert fields["stream_options"] == {"include_usage": True}
    writer = translate.CompactWriter(CALL, "req1", 1)
    writer.provider = "local"
    text = b"".join([*map(writer.event, talk.exchange(fake, "chat", fields)[2]), writer.end()])
    *deltas, last = data_of(text.decode())
    assert "".join(each["delta"] for each in deltas) == PREAMBLE
    assert last == as_plain(whole) | {"done": True}
    assert text.endswith(b"data: [DONE]\n\n")
    (failure,) = data_of(writer.error(ApiError(502, "c", "It broke.")).decode())
    assert failure["error"]["message"] == "It broke."
    with pytest.raises(ApiError, match="'n' must be 1"):
        translate.compact_request(fields | {"n": 2})


@pytest.mark.parametrize(
    "calls",
    [
        [(0, "a", "f", '{"x":'), (0, None, None, "1}"), (0, "b", "g", '{"y":2}')],
        [(None, "a", "f", '{"x":'), (None, None, None, "1}"), (None, "b", "g", '{"y":2}')],
        [(0, "", "f", '{"x":1}'), (0, "", "g", '{"y":2}')],
        [(0, "a", "f", '{"x":'), (1, "b", "g", '{"y":2}'), (0, "a", "f", "1}")],
    ],
    ids=["one index", "no index", "no ids", "interleaved"],
)
def test_calls_are_kept_apart_however_a_server_numbers_them(calls):
    deltas = [
        {"tool_calls": [{"index": n, "id": call_id, "function": {"name": f, "arguments": text}}]}
        for n, call_id, f, text in calls
    ]
    choices = [*({"delta": each} for each in deltas), {"finish_reason": "tool_calls"}]
    answer = talk.assembled("chat", [as_event({"choices": [each]}) for each in choices], Usage())
    assert [call[1:] for call in talk.calls_of("chat", answer)] == [
        ("f", {"x": 1}),
        ("g", {"y": 2}),
    ]
