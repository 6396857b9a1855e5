"""The vendors' own SDKs against the running gateway. `just test-vllm` reruns this on real vLLM."""

import json
import secrets
from decimal import Decimal

import anthropic
import openai
import pytest

from tests.support import vllm
from tests.support.processes import model_block
from tests.support.waiting import until

pytestmark = pytest.mark.vllm

HELLO = [{"role": "user", "content": "Say hello."}]
WEATHER = [{"role": "user", "content": "Weather in Paris?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "parameters": SCHEMA, "strict": True}


@pytest.fixture(scope="module")
def gateway(module_lab):
    lab = module_lab
    if vllm.WANTED:
        chat = lab.own(vllm.RealVllm(lab.path("chat.log")))
        embed = lab.own(vllm.RealVllm(lab.path("embed.log"), model=vllm.EMBEDDING_MODEL))
    else:
        chat = embed = lab.engine()
    gateway = lab.gateway(model_block("m", chat.url) + model_block("embed", embed.url, pool=None))
    yield gateway
    gateway.assert_nothing_held()


@pytest.fixture
def key(gateway):
    return gateway.new_key()


@pytest.fixture
def oai(gateway, key):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key["key"], max_retries=0)


@pytest.fixture
def claude(gateway, key):
    return anthropic.Anthropic(base_url=gateway.url, api_key=key["key"], max_retries=0)


def assert_charged(gateway, key, prompt, completion, requests=1):
    row = gateway.spent_by(key, requests)
    assert (row["prompt_tokens"], row["completion_tokens"], row["estimated"]) == (
        prompt,
        completion,
        0,
    )
    cached = row["cached_tokens"]
    cost = (prompt - cached + Decimal("0.1") * cached + 10 * completion) / 10**6
    assert Decimal(str(row["gpu_hours"])) == cost > 0


def test_chat(gateway, key, oai):
    answer = oai.chat.completions.create(model="m", messages=HELLO, max_tokens=4, n=2)
    assert answer.model == "m"
    assert answer._request_id.startswith("req_")
    assert [bool(choice.message.content) for choice in answer.choices] == [True, True]
    assert_charged(gateway, key, answer.usage.prompt_tokens, answer.usage.completion_tokens)


def test_chat_stream_shows_usage_only_when_asked_and_is_charged_either_way(gateway, key, oai):
    ask = {"model": "m", "messages": HELLO, "max_tokens": 4, "temperature": 0, "stream": True}
    plain = list(oai.chat.completions.create(**ask))
    *chunks, last = oai.chat.completions.create(**ask, stream_options={"include_usage": True})
    assert {(chunk.model, chunk.usage, len(chunk.choices)) for chunk in plain + chunks} == {
        ("m", None, 1)
    }
    assert "".join(chunk.choices[0].delta.content or "" for chunk in plain)
    assert (last.choices, last.usage.completion_tokens) == ([], 4)
    assert_charged(gateway, key, 2 * last.usage.prompt_tokens, 8, requests=2)


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_tool_round_trip(oai, streamed):
    ask = {"model": "m", "temperature": 0, "tools": [{"type": "function", "function": FUNCTION}]}
    forced = {"type": "function", "function": {"name": "get_weather"}}
    first = ask | {"messages": WEATHER, "max_tokens": 100, "tool_choice": forced}
    if streamed:
        with oai.chat.completions.stream(**first) as stream:
            answer = stream.get_final_completion()
    else:
        answer = oai.chat.completions.create(**first)
    (call,) = answer.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Paris"},
    )
    history = [
        *WEATHER,
        answer.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": "Sunny"},
    ]
    assert (
        oai.chat.completions.create(**ask, messages=history, max_tokens=4)
        .choices[0]
        .message.content
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(gateway, key, oai):
    ask = {"model": "m", "prompt": ["The sky is", "The sea is"], "max_tokens": 4, "temperature": 0}
    whole = oai.completions.create(**ask)
    texts = ["", ""]
    for chunk in oai.completions.create(**ask, stream=True):
        assert (chunk.model, chunk.usage) == ("m", None)
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert_charged(gateway, key, 2 * whole.usage.prompt_tokens, 16, requests=2)


def test_embeddings(gateway, key, oai):
    answer = oai.embeddings.create(model="embed", input=["hello", "big world"])
    assert answer.model == "embed"
    assert len(answer.data[0].embedding) == len(answer.data[1].embedding) > 1
    assert_charged(gateway, key, answer.usage.prompt_tokens, 0)


@pytest.mark.parametrize("streamed", [False, True])
def test_responses(gateway, key, oai, streamed):
    ask = {"model": "m", "input": "Tell a long story.", "max_output_tokens": 6, "temperature": 0}
    if streamed:
        events = list(oai.responses.create(**ask, stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[0].response.model == "m"
        answer = events[-1].response
    else:
        answer = oai.responses.create(**ask)
    assert answer.model == "m"
    assert answer.output_text
    assert_charged(gateway, key, answer.usage.input_tokens, 6)


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_tool_round_trip(oai, streamed):
    ask = {"model": "m", "temperature": 0, "tools": [{"type": "function", **FUNCTION}]}
    forced = {"type": "function", "name": "get_weather"}
    first = ask | {"input": WEATHER, "max_output_tokens": 100, "tool_choice": forced}
    if streamed:
        with oai.responses.stream(**first) as stream:
            answer = stream.get_final_response()
    else:
        answer = oai.responses.create(**first)
    (call,) = answer.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    made = call.model_dump(include={"type", "call_id", "name", "arguments"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    assert oai.responses.create(
        **ask, input=[*WEATHER, made, result], max_output_tokens=4
    ).output_text


def message(claude, streamed, **ask):
    ask |= {"model": "m", "extra_body": {"temperature": 0}}
    if not streamed:
        return claude.messages.create(**ask)
    with claude.messages.stream(**ask) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("streamed", [False, True])
def test_messages(gateway, key, claude, streamed):
    answer = message(claude, streamed, messages=HELLO, max_tokens=4, system="Be brief.")
    assert (answer.model, answer.stop_reason) == ("m", "max_tokens")
    assert answer.content[0].text
    counted = claude.messages.count_tokens(model="m", messages=HELLO, system="Be brief.")
    assert_charged(gateway, key, counted.input_tokens, 4)  # counting itself is free


@pytest.mark.parametrize("streamed", [False, True])
def test_messages_tool_round_trip(claude, streamed):
    tools = [{"name": "get_weather", "input_schema": SCHEMA, "strict": True}]
    forced = {"type": "tool", "name": "get_weather"}
    answer = message(
        claude, streamed, messages=WEATHER, max_tokens=100, tools=tools, tool_choice=forced
    )
    (call,) = answer.content
    assert (answer.stop_reason, call.name, call.input) == (
        "tool_use",
        "get_weather",
        {"city": "Paris"},
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    history = [
        *WEATHER,
        {
            "role": "assistant",
            "content": [call.model_dump(include={"type", "id", "name", "input"})],
        },
        {"role": "user", "content": [result]},
    ]
    assert message(claude, streamed, messages=history, max_tokens=4, tools=tools).content[0].text


def test_both_sdks_list_the_models(oai, claude):
    assert [model.id for model in oai.models.list()] == ["m", "embed"]
    assert [model.id for model in claude.models.list()] == ["m", "embed"]
    assert oai.models.retrieve("m").id == claude.models.retrieve("m").id == "m"


def test_errors_become_each_sdks_own_exceptions(oai, claude):
    with pytest.raises(openai.NotFoundError) as raised:
        oai.chat.completions.create(model="nope", messages=HELLO)
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.AuthenticationError):
        oai.with_options(api_key="fg-wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        oai.chat.completions.create(model="m", messages=HELLO, max_tokens=10**7, stream=True)
    with pytest.raises(anthropic.NotFoundError) as raised:
        claude.messages.create(model="nope", messages=HELLO, max_tokens=1)
    assert raised.value.body["error"]["type"] == "not_found_error"
    assert raised.value.request_id == raised.value.body["request_id"]
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="fg-wrong").models.list()


def test_the_prefix_cache_is_shared_within_an_organisation_only(gateway):
    messages = [{"role": "user", "content": secrets.token_hex(4) + " one two three" * 100}]

    def cached(team, **extra):
        client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.key(team))
        answer = client.chat.completions.create(model="m", messages=messages, max_tokens=1, **extra)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert cached("a1", extra_body={"cache_salt": "guess"}) == 0
    assert cached("a2") >= 256
    assert cached("b1", extra_body={"cache_salt": "guess"}) == 0


def test_a_cached_prompt_costs_the_same_on_every_route_streamed_or_not(gateway, claude):
    messages = [{"role": "user", "content": secrets.token_hex(4) + " four five six" * 100}]
    message(claude, False, messages=messages, max_tokens=2)
    rows = []
    for path in ("/v1/messages", "/v1/chat/completions"):
        for stream in (False, True):
            key = gateway.new_key()
            body = {"model": "m", "messages": messages, "max_tokens": 2, "temperature": 0}
            assert gateway.post(path, body | {"stream": stream}, key["key"]).is_success
            rows.append(gateway.spent_by(key) | {"key": None})
    assert rows[0]["cached_tokens"] >= 256
    assert rows[1:] == rows[:1] * 3


def test_an_aborted_chat_stream_is_charged_exactly(gateway, key, oai):
    story = [{"role": "user", "content": "Tell a very long story. [tokens=1500]"}]
    running = {"include_usage": True, "continuous_usage_stats": True}
    with oai.chat.completions.create(
        model="m",
        messages=story,
        max_tokens=1500,
        temperature=0,
        stream=True,
        stream_options=running,
    ) as stream:
        seen = next(chunk.usage for chunk in stream if chunk.usage.completion_tokens >= 5)
    row = gateway.spent_by(key)
    assert (row["prompt_tokens"], row["estimated"]) == (seen.prompt_tokens, 0)
    assert seen.completion_tokens <= row["completion_tokens"] < 1500
    until(lambda: gateway.metric("requests_total", status="499"))
