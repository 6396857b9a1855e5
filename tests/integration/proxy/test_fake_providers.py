"""Each vendor's own SDK accepts its fake, and the fakes refuse what the vendors do."""

import json

import anthropic
import httpx
import ollama
import openai
import pytest
from google import genai
from google.genai import errors, types

from tests.support.providers import ANSWER, ARGUMENTS, FAKES, VECTOR, talk

either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def servers():
    with (
        FAKES["openai"]() as a,
        FAKES["anthropic"]() as b,
        FAKES["gemini"]() as c,
        FAKES["ollama"]() as d,
    ):
        yield {fake.kind: fake for fake in (a, b, c, d)}


@pytest.fixture
def fakes(servers):
    for fake in servers.values():
        fake.reset()
    return servers


@pytest.fixture(scope="module")
def clients(servers):
    clients, settings = talk.Clients(), {"api_key": "provider-key", "max_retries": 0}
    with (
        openai.OpenAI(base_url=f"{servers['openai'].url}/v1", **settings) as clients.openai,
        anthropic.Anthropic(base_url=servers["anthropic"].url, **settings) as clients.anthropic,
    ):
        yield clients


def gemini_client(fake, key="provider-key"):
    return genai.Client(vertexai=False, api_key=key, http_options={"base_url": fake.url})


@pytest.fixture(scope="module")
def gemini(servers):
    with gemini_client(servers["gemini"]) as client:
        yield client.models


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
@either_way
def test_openai_and_anthropic_sdks_hold_a_conversation(fakes, clients, api, stream):
    fields = talk.opening(api)
    first = clients.ask(api, fields, stream).to_dict(warnings=False)
    assert [call[2] for call in talk.calls_of(api, first)] == ARGUMENTS
    history = clients.ask(api, fields, False).to_dict()  # an accumulator adds fields of its own
    second = clients.ask(api, talk.continued(api, fields, history), stream)
    assert talk.texts_of(api, second.to_dict(warnings=False))[0] == ANSWER


@either_way
def test_gemini_sdk_holds_a_conversation(fakes, gemini, stream):
    tool = {"function_declarations": [{"name": "weather", "parameters_json_schema": talk.SCHEMA}]}

    def ask(contents):
        request = {"model": "m", "contents": contents, "config": {"tools": [tool]}}
        chunks = (
            [*gemini.generate_content_stream(**request)]
            if stream
            else [gemini.generate_content(**request)]
        )
        assert chunks[-1].usage_metadata.total_token_count == 120
        return [part for chunk in chunks for part in chunk.candidates[0].content.parts]

    parts = ask("Hi")
    assert [part.function_call.args for part in parts if part.function_call] == ARGUMENTS
    result = types.Part.from_function_response(name="weather", response={"output": "sun"})
    history = [types.UserContent("Hi"), types.ModelContent(parts), types.UserContent([result] * 2)]
    assert "".join(part.text for part in ask(history)) == ANSWER

    for signature, refusal in ((b"foreign", "Corrupted"), (None, "missing a thought_signature")):
        history[1].parts[-2].thought_signature = signature
        with pytest.raises(errors.ClientError, match=refusal):
            ask(history)


@either_way
def test_ollama_sdk_holds_a_conversation(fakes, stream):
    client = ollama.Client(fakes["ollama"].url, headers={"authorization": "Bearer provider-key"})

    def ask(messages):
        answer = client.chat("m", messages, tools=[talk.tool("chat")], think=True, stream=stream)
        return [line.message for line in (answer if stream else [answer])]

    history = [{"role": "user", "content": "Hi"}]
    history += ask(history)
    calls = [call for message in history[1:] for call in message.tool_calls or ()]
    assert [call.function.arguments for call in calls] == ARGUMENTS
    history.append({"role": "tool", "content": "sun"})
    assert "".join(message.content for message in ask(history)) == ANSWER
    assert client.embed("m", "a").embeddings == [VECTOR]


def test_embeddings(fakes, clients, gemini):
    assert clients.openai.embeddings.create(model="m", input="a").data[0].embedding == VECTOR
    assert gemini.embed_content(model="m", contents="a").embeddings[0].values == VECTOR


def test_each_fake_wants_its_key_in_its_own_header(fakes):
    places = {
        "authorization": "Bearer provider-key",
        "x-api-key": "provider-key",
        "x-goog-api-key": "provider-key",
    }
    routes = {
        "openai": ("/v1/models", ["authorization"]),
        "anthropic": ("/v1/models", ["x-api-key", "authorization"]),
        "gemini": ("/v1beta/models", ["x-goog-api-key"]),
        "ollama": ("/api/tags", ["authorization"]),
    }
    with httpx.Client(headers={"anthropic-version": "2023-06-01"}, trust_env=False) as http:
        for kind, (path, own) in routes.items():
            for name, value in places.items():
                answer = http.get(fakes[kind].url + path, headers={name: value})
                assert answer.is_success == (name in own)


USER = {"role": "user", "content": "Hi"}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
UNSIGNED = {"type": "thinking", "thinking": "Hm", "signature": ""}


@pytest.mark.parametrize(
    ("api", "fields", "refusal"),
    [
        ("chat", {"cache_salt": "x"}, "cache_salt"),
        ("chat", {"max_tokens": 5}, "max_completion_tokens"),
        ("chat", {"tools": [talk.tool("chat", "a.b")]}, "Invalid name"),
        (
            "chat",
            {"messages": [{"role": "tool", "tool_call_id": "a", "content": ""}]},
            "must answer",
        ),
        ("responses", {"priority": 0}, "priority"),
        ("responses", {"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "verified"),
        ("messages", {"context_management": {}}, "context_management"),
        ("messages", {"messages": [USER | {"name": "x"}]}, "messages.0.name"),
        ("messages", {"messages": [USER, USER]}, "alternate"),
        (
            "messages",
            {"messages": [USER, {"role": "assistant", "content": [UNSIGNED]}]},
            "signature",
        ),
        (
            "messages",
            {
                "thinking": {"type": "adaptive"},
                "messages": [USER, {"role": "assistant", "content": [USE]}, RESULT],
            },
            "Expected `thinking`",
        ),
    ],
)
def test_the_fakes_refuse_what_their_vendors_would(fakes, clients, api, fields, refusal):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=refusal):
        clients.ask(api, talk.hello(api, extra_body=fields), False)


def test_gemini_refuses_json_schema_in_its_openapi_field(fakes):
    declaration = {"name": "f", "parameters": {"type": "OBJECT", "propertyNames": {}}}
    body = {"contents": [], "tools": [{"functionDeclarations": [declaration]}]}
    headers = {"x-goog-api-key": "provider-key"}
    reply = fakes["gemini"].respond("/v1beta/models/m:generateContent", headers, json.dumps(body))
    assert (reply.status, b"propertyNames" in reply.body) == (400, True)


def test_the_sdks_see_the_failures_that_a_fake_is_told_to_make(fakes, clients):
    fake, fields = fakes["anthropic"], talk.hello("messages")
    fake.will("fail", status=429, wait=3)
    with pytest.raises(anthropic.RateLimitError) as caught:
        clients.ask("messages", fields, False)
    assert caught.value.response.headers["retry-after"] == "3"
    fake.will("overflow")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        clients.ask("messages", fields, True)
    fake.will("error", after=4)
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        clients.ask("messages", fields, True)
    assert clients.ask("messages", fields, True).content[0].text == ANSWER
    fake.will("stall")
    with pytest.raises(anthropic.APITimeoutError):
        clients.ask("messages", fields | {"timeout": 0.2}, False)
