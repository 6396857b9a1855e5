"""The official SDKs read what the simulated engine writes."""

import json
import math
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from fairgate.toolkit.engine.script import TEXT
from tests.support.sim_engine import running_engine

ASK = [{"role": "user", "content": "Weather in Paris?"}]


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Lyon"]
    days: int


SCHEMA = Weather.model_json_schema()
ARGUMENTS = {"city": "Paris", "days": 1}


@pytest.fixture(scope="module")
def url():
    with running_engine("--api-key", "k", "--step-seconds", "0") as engine:
        yield engine.url


@pytest.fixture(scope="module")
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(url):
    with anthropic.Anthropic(base_url=url, auth_token="k", max_retries=0) as client:
        yield client


def test_chat_stream_with_two_choices(gpt):
    options = {"include_usage": True}
    with gpt.chat.completions.stream(model="sim", messages=ASK, n=2, stream_options=options) as s:
        answer = s.get_final_completion()
    assert [(c.message.content, c.finish_reason) for c in answer.choices] == [(TEXT, "stop")] * 2
    assert answer.usage.completion_tokens == 48


def test_chat_tool_call_stream(gpt):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    with gpt.chat.completions.stream(
        model="sim", messages=ASK, tools=tools, tool_choice="required"
    ) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
    assert choice.finish_reason == "tool_calls"


def test_structured_answers_on_every_api(gpt, claude):
    chat = gpt.chat.completions.parse(model="sim", messages=ASK, response_format=Weather)
    response = gpt.responses.parse(model="sim", input=ASK, text_format=Weather)
    message = claude.messages.parse(model="sim", messages=ASK, max_tokens=99, output_format=Weather)
    parsed = [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]
    assert parsed == [Weather(**ARGUMENTS)] * 3


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of the whole API
def test_completions_stream_over_a_prompt_list(gpt):
    texts = {}
    prompts = ["[tokens=1]", "[tokens=2]"]
    for chunk in gpt.completions.create(model="sim", prompt=prompts, n=2, stream=True):
        [choice] = chunk.choices
        texts[choice.index] = texts.get(choice.index, "") + choice.text
    assert texts == {0: "This", 1: "This", 2: "This answer", 3: "This answer"}


def test_embeddings_are_the_same_in_both_encodings(gpt):
    packed = gpt.embeddings.create(model="sim", input=["one", "two"])
    plain = gpt.embeddings.create(model="sim", input="two", encoding_format="float")
    assert packed.data[0].embedding != packed.data[1].embedding == plain.data[0].embedding
    assert math.hypot(*plain.data[0].embedding) == pytest.approx(1)


def test_responses_stream(gpt):
    with gpt.responses.stream(model="sim", input="Hello") as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_text == "".join(deltas) == TEXT


def test_responses_tool_call_stream(gpt):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    with gpt.responses.stream(
        model="sim", input=ASK, tools=tools, tool_choice="required"
    ) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)


def test_messages_tool_call_stream(claude):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    with claude.messages.stream(
        model="sim", messages=ASK, max_tokens=99, tools=tools, tool_choice={"type": "any"}
    ) as stream:
        message = stream.get_final_message()
    assert (message.content[0].input, message.stop_reason) == (ARGUMENTS, "tool_use")


def test_a_coding_agents_turn_is_answered_in_text(claude):
    thought = {"type": "thinking", "thinking": "Look it up.", "signature": "s"}
    call = {"type": "tool_use", "id": "t1", "name": "weather", "input": ARGUMENTS}
    result = {
        "type": "tool_result",
        "tool_use_id": "t1",
        "content": [{"type": "text", "text": "9"}],
    }
    turn = {
        "model": "sim",
        "system": [
            {"type": "text", "text": "Be brief. " * 50, "cache_control": {"type": "ephemeral"}}
        ],
        "tools": [{"name": "weather", "description": "Forecasts", "input_schema": SCHEMA}],
        "thinking": {"type": "adaptive"},
        "messages": [
            *ASK,
            {"role": "system", "content": "The user is in a hurry."},
            {"role": "assistant", "content": [thought, call]},
            {"role": "user", "content": [result]},
        ],
    }
    with claude.beta.messages.stream(**turn, max_tokens=128_000) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_reason) == (TEXT, "end_turn")
    usage = message.usage
    prompt = usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens
    assert claude.messages.count_tokens(**turn).input_tokens == prompt > 100
