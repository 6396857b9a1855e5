"""A conversation whose texts stay undecoded becomes the call that a decoded one would."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import asdict

from fairgate.wire.endpoints import MESSAGES, RERANK, RESPONSES
from fairgate.wire.errors import ApiError
from fairgate.wire.json import decode_request
from fairgate.wire.media import MediaRules
from fairgate.wire.rewrite import RAW_TEXTS, rewrite

FIRST = b'{"role":"system","content":"x-anthropic-billing-header: 1\\n%b"}' % ("é".encode() * 8192)
IMAGE = b'[{"type":"image_url","image_url":{"url":"http://elsewhere.test/"}}]'
CHAT_TURN = [
    b'{"role":"assistant","content":null,"tool_calls":[{"id":"1","function":{"name":"f"}}]}',
    b'{"role":"tool","tool_call_id":"1","content":"a\\n\\"b\\""}',
]
MESSAGES_TURN = [
    b'{"role":"assistant","content":[{"type":"thinking","thinking":"","signature":"s"},'
    b'{"type":"tool_use","id":"1","name":"f","input":{"b":[1],"a":{"cache_control":2}}}]}',
    b'{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","is_error":false,"content":'
    b'[{"type":"text","text":"a","cache_control":{"type":"ephemeral"}}]}]}',
]


@pytest.fixture(autouse=True, scope="module")
def _every_text_is_long():
    with patch("fairgate.wire.json.MIN_RAW_BYTES", 1):
        yield


def body(messages):
    return b'{"model":"m","max_tokens":9,"messages":[%b]}' % b",".join([FIRST, *messages])


def once(pairs):
    assert len(dict(pairs)) == len(pairs), "a key is sent twice"
    return dict(pairs)


def outcome(data, decode, wide=False):
    try:
        fields = decode(data)
        call = rewrite(MESSAGES, fields, (), MediaRules((), str.upper), wide=wide)
    except ApiError as error:
        return error.code
    public = json.loads(call.public.decode(), object_pairs_hook=once)
    public = json.dumps(public["messages"]), public  # their order decides cache affinity
    return asdict(call) | {"public": public, "prompt_estimate": None}


def decode_lazily(data):
    return decode_request(data, RAW_TEXTS)


def decode_whole(data):
    return decode_request(data)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("turn", [CHAT_TURN, MESSAGES_TURN], ids=["chat", "messages"])
def test_an_agents_long_texts_stay_raw(turn, wide):
    text = decode_lazily(body(turn))["messages"][-1]["content"]
    while isinstance(text, list):
        text = text[0].get("text") or text[0]["content"]
    assert isinstance(text, Raw)
    quick = outcome(body(turn), decode_lazily, wide)
    assert quick == outcome(body(turn), decode_whole, wide)
    assert ("ephemeral" in str(quick)) == (wide and turn is MESSAGES_TURN)


@pytest.mark.parametrize(
    ("members", "code"),
    [
        (b'"content":"a","content":' + IMAGE, "media_url_not_allowed"),
        (b'"c\\u006fntent":' + IMAGE, "media_url_not_allowed"),
        (
            b'"content":[{"type":"","content":[{"type":"","content":%b}]}]' % IMAGE,
            "media_url_not_allowed",
        ),
        (b'"content":"\xc3("', "invalid_json"),
        (b'"content":"\\ud800"', "invalid_json"),
        (b'"content":"\\x"', "invalid_json"),
        (b'"content":1e999', "invalid_json"),
        (b'"content":"\n"', "invalid_json"),
        (b'"tool_calls":' + b"[" * 130 + b"]" * 130, "invalid_json"),
        (b'"content":[{"type":"","text":%b}]' % (b"[" * 130 + b"]" * 130), "invalid_json"),
    ],
    ids=range(10),
)
def test_what_is_refused_decoded_is_refused_undecoded(members, code):
    assert outcome(body([b'{"role":"user",%b}' % members]), decode_lazily) == code


def test_an_encoder_that_escapes_markup_does_not_swell_the_estimate():
    def estimate(text):
        fields = decode_lazily(b'{"model":"m","messages":[%b]}' % text)
        return rewrite(MESSAGES, fields, (), MediaRules((), str)).prompt_estimate

    plain = b",".join(['{"content":"<é>","role":"user"}'.encode()] * 1000)
    assert estimate(plain.replace(b"<", b"\\u003c")) == estimate(plain)


def test_a_bad_byte_is_found_wherever_the_slices_end():
    for padding in range(4):
        for tail in ("🙂".encode(), "🙂".encode()[:3]):
            text = b"a" * padding + "🙂".encode() * 9000 + tail
            data = body([b'{"role":"user","content":"%b"}' % text])
            assert outcome(data, decode_lazily) == outcome(data, decode_whole)


def objects(first, names, values):
    pairs = st.lists(st.tuples(st.sampled_from(names), values), max_size=3)
    return pairs.map(lambda some: b"{%b}" % b", ".join([first, *map(b'"%b": %b'.__mod__, some)]))


def lists(items):
    return st.lists(items, max_size=2).map(lambda some: b"[%b]" % b",".join(some))


SCRAPS = [b"a", b"\\n", b"\\u00e9", "東".encode(), b"\\ud83d", b"\\ude42", b"\xed\xa0\x80", b"\\"]
texts = st.lists(st.sampled_from(SCRAPS[:4] * 8 + SCRAPS), max_size=3).map(
    lambda scraps: b'"%b"' % b"".join(scraps)
)
leaves = texts | st.sampled_from([b"null", b"1.50", b'{"a":"b","a":"c"}', IMAGE])
BLOCK_NAMES = [b"text", b"content", b"cont\\u0065nt", b"input", b"cache_control", b"uuid"]
values = st.recursive(
    leaves, lambda inner: lists(objects(b'"type":"t"', BLOCK_NAMES, inner)), max_leaves=4
)
messages = objects(b'"role":"user"', [b"content", b"content", b"tool_calls", b"name"], values)


@settings(max_examples=200)
@given(st.lists(messages, max_size=2), st.booleans())
def test_raw_texts_never_change_the_call(some, wide):
    assert outcome(body(some), decode_lazily, wide) == outcome(body(some), decode_whole, wide)


@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [
        (RESPONSES, {"input": [{"type": "function_call_output", "output": "é"}], "unknown": [{}]}),
        (RERANK, {"query": "q", "documents": [{"text": "é"}, "b"]}),
        (MESSAGES, {"system": [{"text": "x-anthropic-billing-header: 1\nBe"}], "messages": [{}]}),
    ],
)
def test_every_route_makes_the_same_call_of_raw_texts(endpoint, fields):
    data = json.dumps({"model": "m"} | fields, ensure_ascii=False).encode()
    lazy, whole = (
        rewrite(endpoint, decode(data), (), MediaRules((), str))
        for decode in (decode_lazily, decode_whole)
    )
    assert lazy == whole
    assert b"billing" not in lazy.public
