import json

import pytest

from fairgate.toolkit.engine.prompts import plain_prompts, render_chat, tokenize
from fairgate.toolkit.engine.schema_example import example
from fairgate.toolkit.engine.script import TEXT, AnswerSpec, write_script

CITY = {"properties": {"city": {"enum": ["Paris", "Lyon"]}}}


@pytest.mark.parametrize(
    ("text", "count"),
    [("", 0), ("The sky is blue.", 4), ("x" * 4000, 998), ("a\n\n  b ", 4), ("naïve 東京", 2)],
)
def test_tokens_cover_the_text(text, count):
    tokens = tokenize(text)
    assert ("".join(tokens), len(tokens)) == (text, count)


def test_a_conversation_that_grows_keeps_its_prefix():
    first = [("user", "Hello there")]
    before = render_chat(first)
    assert render_chat([*first, ("assistant", "Hi"), ("user", "Bye")])[: len(before)] == before


def test_parts_read_like_plain_text():
    parts = [{"type": "text", "text": "Hello there", "cache_control": {"type": "ephemeral"}}]
    assert render_chat([("user", parts)]) == render_chat([("user", "Hello there")])


def test_an_image_is_one_token_that_depends_on_its_content():
    one, other = (
        render_chat(
            [("user", [{"type": "image_url", "image_url": {"url": "data:," + fill * 999}}])]
        )
        for fill in "ab"
    )
    assert one != other
    assert len(one) == len(render_chat([("user", "word")]))


@pytest.mark.parametrize(
    ("given", "lengths"),
    [("a b", [2]), (["a", "b c"], [1, 2]), ([7, 8], [2]), ([[7], [8]], [1, 1])],
)
def test_plain_prompts_come_in_four_forms(given, lengths):
    assert [len(prompt) for prompt in plain_prompts(given)] == lengths


@pytest.mark.parametrize(
    ("wish", "prompt", "length", "reason"),
    [
        (AnswerSpec(), "hi", 24, "stop"),
        (AnswerSpec(max_tokens=5), "hi", 5, "length"),
        (AnswerSpec(max_tokens=90, ignore_eos=True), "hi", 90, "length"),
        (AnswerSpec(ignore_eos=True), "hi", 1000, "length"),
        (AnswerSpec(min_tokens=40), "hi", 40, "stop"),
        (AnswerSpec(), "[tokens=300] then [tokens=7]", 7, "stop"),
        (AnswerSpec(max_tokens=50), "[tokens=300]", 50, "length"),
        (AnswerSpec(), "[tokens=123456789]", 1000, "length"),
    ],
)
def test_where_an_answer_ends(wish, prompt, length, reason):
    script = write_script(wish, tokenize(prompt), room=1000)
    assert (script.length, script.finish_reason) == (length, reason)
    assert len(tokenize(script.output)) == length


def test_the_answer_says_that_it_is_simulated():
    assert write_script(AnswerSpec(), ["hi"], room=1000).output == TEXT
    assert "simulated" in TEXT


@pytest.mark.parametrize("prompt", ["hi", "[tokens=1]", "[tokens=50]"])
def test_json_stays_valid_at_any_asked_length(prompt):
    script = write_script(AnswerSpec(schema=CITY, tool="weather"), tokenize(prompt), room=1000)
    assert json.loads(script.output) == {"city": "Paris"}
    assert script.completes_call


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({}, {}),
        (CITY, {"city": "Paris"}),
        ({"properties": {"a": {"type": "boolean"}, "b": {}}, "required": ["a"]}, {"a": True}),
        ({"type": ["string", "null"], "maxLength": 3}, "sim"),
        ({"type": "string", "minLength": 11}, "simulated.."),
        ({"type": "integer", "minimum": 5, "maximum": 5}, 5),
        ({"type": "integer", "exclusiveMinimum": 5}, 6),
        ({"type": "number", "minimum": 0, "exclusiveMaximum": 1}, 0.5),
        ({"type": "array", "items": {"const": 0}, "minItems": 2}, [0, 0]),
        ({"anyOf": [{"$ref": "#/$defs/c"}, {"type": "null"}], "$defs": {"c": {"const": 1}}}, 1),
        ({"allOf": [CITY, {"properties": {"n": {"type": "integer"}}}]}, {"city": "Paris", "n": 1}),
        ({"properties": 3, "required": "x", "enum": None}, {}),
    ],
)
def test_examples_follow_their_schema(schema, value):
    assert example(schema) == value


def test_a_schema_without_end_gets_a_bounded_example():
    schema = {"properties": {name: {"$ref": "#"} for name in "abcdefghij"}}
    assert len(json.dumps(example(schema))) < 100_000
