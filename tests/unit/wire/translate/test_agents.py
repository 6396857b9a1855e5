"""Codex's tools, and signed state on its way through clients that do not know of it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairgate.wire import translate
from fairgate.wire.json import decode_members, encode
from fairgate.wire.translate.arguments import FreeText
from fairgate.wire.translate.events import as_event, as_members, as_plain
from tests.support import captures
from tests.support.providers import ANSWER, FAKES, THOUGHT, talk
from tests.support.providers.openai_responses import event_type

PATCH = '*** Begin Patch\n+print("é\\😀")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
CUSTOM = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}
NAMESPACE = {
    "type": "namespace",
    "name": "mcp__maps__",
    "description": "Maps.",
    "tools": [talk.tool("responses")],
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": talk.SCHEMA}
APIS = ("chat", "messages", "responses")


@pytest.mark.parametrize("kind", FAKES)
def test_codex_tools_are_flattened_and_mapped_back(kind):
    fake = FAKES[kind]()
    fake.calls = [
        ("apply_patch", {"input": PATCH}),
        ("mcp__maps__weather", {}),
        ("tool_search", {"city": "x"}),
    ]
    fields = talk.hello(
        "responses", tools=[CUSTOM, NAMESPACE, SEARCH, {"type": "web_search"}], stream=True
    )
    answer, _, events = talk.exchange(fake, "responses", fields)
    assert b"start: PATCH" in fake.seen[0].body
    events = [event_type().validate_python(event) for event in talk.plain(events)]
    assert events[-1].type == "response.completed"
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == PATCH
    assert len(deltas) > 1 or kind in ("gemini", "ollama")
    patch, weather, search = answer["output"][-3:]
    assert (patch["type"], patch["name"], patch["input"]) == (
        "custom_tool_call",
        "apply_patch",
        PATCH,
    )
    assert (weather["namespace"], weather["name"]) == ("mcp__maps__", "weather")
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"city": "x"})

    fields = talk.continued("responses", fields, answer)
    fields["input"] += [
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done"},
        {
            "type": "tool_search_output",
            "call_id": search["call_id"],
            "tools": [talk.tool("responses", "found")],
        },
    ]
    assert talk.texts_of("responses", talk.exchange(fake, "responses", fields)[0])[0] == ANSWER
    assert fake.seen[1].body.count(b"mcp__maps__weather") >= 2
    assert b'"name":"found"' in fake.seen[1].body


@settings(max_examples=60, deadline=None)
@given(st.text(), st.booleans(), st.integers(1, 9))
def test_free_text_is_unwrapped_wherever_it_is_cut(text, escaped, step):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=escaped), FreeText()
    pieces = [reader.feed(arguments[n : n + step]) for n in range(0, len(arguments), step)]
    assert ("".join(pieces), reader.rest()) == (text, "")


@pytest.mark.parametrize(
    "arguments", ["a\nb", '{"patch":"a\\nb"}', '{"x":"","input":"a\\nb"}', '{"input":"a\nb"}']
)
def test_free_text_that_the_model_wrapped_in_its_own_way(arguments):
    reader = FreeText()
    assert reader.feed(arguments) + reader.rest() == "a\nb"


@pytest.mark.parametrize(
    ("fields", "native"),
    [
        ({"tools": [talk.tool("responses")], "input": [{"role": "user", "content": "Hi"}]}, True),
        ({"tools": [CUSTOM]}, False),
        ({"tools": [NAMESPACE]}, False),
        ({"input": [{"type": "custom_tool_call_output"}]}, False),
        ({"input": [{"type": "function_call", "namespace": "n"}]}, False),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, False),
    ],
)
def test_which_responses_requests_vllm_takes_itself(fields, native):
    assert translate.is_native("responses", talk.target("vllm"), fields) == native
    assert translate.is_native("responses", talk.target("openai"), fields)
    assert not translate.is_native("responses", talk.target("openai", drop={"responses"}), fields)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_signed_thought_without_text_comes_back_unchanged(api, stream):
    fake, fields = FAKES["anthropic"](), talk.opening(api) | {"stream": stream}
    fake.thought = ""
    made = talk.accepted(
        fake, api, talk.continued(api, fields, talk.exchange(fake, api, fields)[0])
    )
    assert made.body["messages"][1]["content"][0] == {
        "type": "thinking",
        "thinking": "",
        "signature": fake.sign(""),
    }


@pytest.mark.parametrize("api", APIS)
def test_redacted_thinking_comes_back_unchanged(api):
    block, fields = {"type": "redacted_thinking", "data": "a.b=="}, talk.opening(api)
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    made = translate.plan(api, fields, talk.target("anthropic"))
    answer, _ = made.answer(
        encode({"content": [block, use], "stop_reason": "tool_use"}), talk.HEADING, 1
    )
    made = talk.accepted(FAKES["anthropic"](), api, talk.continued(api, fields, as_plain(answer)))
    assert made.body["messages"][1]["content"] == [block, use]


@pytest.mark.parametrize("lost", ["reasoning_content", "reasoning_details"])
def test_a_chat_client_that_loses_part_of_a_thought_goes_on_without_thinking(lost):
    fake, fields = FAKES["anthropic"](), talk.opening("chat")
    answer, _, _ = talk.exchange(fake, "chat", fields)
    del answer["choices"][0]["message"][lost]
    assert talk.accepted(fake, "chat", talk.continued("chat", fields, answer)).dropped == [
        "thinking"
    ]


def test_geminis_signature_survives_a_chat_client_that_keeps_only_the_standard_fields():
    fake, fields = FAKES["gemini"](), talk.opening("chat")
    answer, _, _ = talk.exchange(fake, "chat", fields | {"stream": True})
    choice = answer["choices"][0]
    choice["message"] = {"role": "assistant", "tool_calls": choice["message"]["tool_calls"]}
    parts = talk.accepted(fake, "chat", talk.continued("chat", fields, answer)).body["contents"][1][
        "parts"
    ]
    assert [part.get("thoughtSignature") for part in parts] == [fake.sign("call"), None]


@pytest.mark.parametrize("api", APIS)
def test_geminis_signature_of_a_text_comes_back_on_it(api):
    fake, fields = FAKES["gemini"](), talk.opening(api) | {"tools": []}
    fields = talk.continued(api, fields, talk.exchange(fake, api, fields)[0])
    parts = talk.accepted(fake, api, fields).body["contents"][1]["parts"]
    assert parts == [{"text": ANSWER, "thoughtSignature": fake.sign("text")}]


def natively(fake, api, fields, issuer):
    """As the gateway passes a request through, and its answer back."""
    if translate.has_marks(encode(fields)):
        fields = translate.unmarked(api, fields, issuer)
    path = {"chat": "/v1/chat/completions"}.get(api, f"/v1/{api}")
    headers = {"authorization": f"Bearer {fake.key}", "anthropic-version": "2023-06-01"}
    reply = fake.respond(path, headers, encode(fields))
    assert reply.status == 200, reply.body
    if not fields.get("stream"):
        return as_plain(translate.marked_answer(as_members(json.loads(reply.body)), issuer))
    events = [as_event(json.loads(piece.partition(b"data: ")[2])) for piece in reply.pieces]
    return talk.assembled(api, [translate.marked_event(e, issuer) for e in events], fake.usage)


@pytest.mark.parametrize(
    ("api", "kind", "signed"),
    [("messages", "anthropic", THOUGHT), ("responses", "openai", "reasoning")],
)
@pytest.mark.parametrize("stream", [False, True])
def test_passed_through_state_returns_only_to_its_issuer(api, kind, signed, stream):
    one, other, fields = FAKES[kind](), FAKES[kind](), talk.opening(api) | {"stream": stream}
    fields = talk.continued(api, fields, natively(one, api, fields, "one"))
    for fake, issuer in ((one, "one"), (other, "other")):
        assert talk.texts_of(api, natively(fake, api, fields, issuer))[0] == ANSWER
        assert (one.sign(signed).encode() in fake.seen[-1].body) == (fake is one)


@pytest.mark.parametrize(
    ("api", "kind"), [("chat", "openai"), ("messages", "anthropic"), ("responses", "openai")]
)
@pytest.mark.parametrize("first", ["anthropic", "gemini", "ollama"])
def test_a_translated_turn_can_be_followed_by_a_passed_through_one(api, kind, first):
    fields = talk.opening(api)
    fields = talk.continued(api, fields, talk.exchange(FAKES[first](), api, fields)[0])
    assert talk.texts_of(api, natively(FAKES[kind](), api, fields, "other"))[0] == ANSWER


def test_reasoning_without_state_returns_as_it_was_and_only_to_its_issuer():
    item = {"type": "reasoning", "id": "rs_1", "summary": []}
    output = as_plain(translate.marked_answer(as_members({"output": [item]}), "vllm"))["output"]
    assert not translate.needs_chat({"input": output})
    assert translate.unmarked("responses", {"input": output}, "vllm") == {"input": [item]}
    assert translate.unmarked("responses", {"input": output}, "openai") == {"input": []}


def test_state_without_a_mark_passes():
    fields = {
        "messages": [{"role": "assistant", "content": [{"type": "thinking", "signature": "x"}]}]
    }
    assert translate.unmarked("messages", fields, "any") == fields


def test_the_token_estimate_follows_text_and_not_the_size_of_an_image():
    def estimate(*content):
        return translate.estimate_tokens({"messages": [{"role": "user", "content": list(content)}]})

    assert estimate({"type": "text", "text": "word" * 1000}) == 1004
    assert estimate({"type": "image", "source": {"type": "base64", "data": "A" * 10**6}}) == 1604
    request = captures.load("messages-count-tokens").request.json()
    assert translate.estimate_tokens(
        request | {"tools": [talk.tool("messages")]}
    ) > translate.estimate_tokens(request)


@pytest.mark.parametrize("step", [1, 99])
@pytest.mark.parametrize(
    "text", [r"re.split('\d+')", r"C:\users\me", "\x1b[0m", r"half \ud83d a pair", r"end \u"]
)
def test_free_text_that_is_badly_escaped_stays_as_the_model_wrote_it(text, step):
    arguments, reader = f'{{"input":"{text}"}}', FreeText()
    pieces = [reader.feed(arguments[n : n + step]) for n in range(0, len(arguments), step)]
    assert "".join(pieces) + reader.rest() == text


@pytest.mark.parametrize("kind", FAKES)
def test_codex_goes_on_after_a_call_whose_arguments_were_no_json(kind):
    call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"ci'}
    fields = talk.continued("responses", talk.opening("responses"), {"output": []})
    fields["input"] += [call, {"type": "function_call_output", "call_id": "a", "output": "Bad"}]
    assert "INVALID_JSON" in str(talk.accepted(FAKES[kind](), "responses", fields).body)


@pytest.mark.parametrize("stream", [False, True])
def test_a_messages_client_that_asks_for_no_thinking_finds_geminis_text_first(stream):
    answer, _, _ = talk.exchange(
        FAKES["gemini"](), "messages", talk.hello("messages", stream=stream)
    )
    assert answer["content"] == [{"type": "text", "text": ANSWER}]


@pytest.mark.parametrize(
    "event",
    [
        b'{"type":"content_block_delta","delta":{"signature":"s","x":1e999}}',
        b'{"type":1,"item":{"type":"reasoning"}}',
        b'{"type":"x","response":"reasoning"}',
    ],
    ids=["number", "type", "response"],
)
def test_an_event_that_cannot_be_marked_passes_as_it_is(event):
    members = decode_members(event)
    assert translate.marked_event((b"x", members), "any") == (b"x", members)
