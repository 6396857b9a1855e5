import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairgate.wire.endpoints import CHAT, ENDPOINTS, MESSAGES, RESPONSES
from fairgate.wire.errors import ApiError
from fairgate.wire.json import decode_request, encode
from fairgate.wire.media import MediaRules
from fairgate.wire.rewrite import MAX_FIELDS, rewrite
from tests.support.wire import data_of

NAMES = st.sampled_from(
    [
        "messages",
        "input",
        "prompt",
        "system",
        "tools",
        "content",
        "output",
        "source",
        "type",
        "text",
        "url",
        "image_url",
        "uuid",
        "n",
        "stream",
        "stream_options",
        "priority",
        "cache_salt",
        "chat_template_kwargs",
        "chat_template",
        "role",
    ]
)
LEAVES = st.sampled_from([None, True, 0, 2, 1.5, "", "text", "system", "function", "data:,"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3)
)
PROMPT = [{"role": "user", "content": "Hi"}]


@settings(derandomize=True, max_examples=600, deadline=None)
@given(st.sampled_from(ENDPOINTS), st.dictionaries(NAMES, VALUES, max_size=4))
def test_any_body_is_refused_cleanly_or_reduced_to_allowed_fields(endpoint, noise):
    prompt = {endpoint.prompt_fields[0]: "Hi" if endpoint.batched else PROMPT}
    fields = decode_request(json.dumps({"model": "m", **prompt, **noise}).encode())
    try:
        call = rewrite(endpoint, fields, (), MediaRules((), lambda uuid: "scoped"))
    except ApiError:
        return
    sent = json.loads(b"".join(call.body({"model": "served", **call.extras})))
    assert sent.keys() <= {"model", "stream"} | endpoint.public | endpoint.extras
    assert "chat_template" not in sent.get("chat_template_kwargs", {})
    assert call.sequences >= 1


def call_of(endpoint, **fields):
    fields = {"model": "m", "messages": PROMPT, **fields}
    return rewrite(endpoint, fields, ("opened",), MediaRules((), str))


def test_media_in_a_dropped_block_does_not_lower_the_estimate():
    billing = {"text": "x-anthropic-billing-header", "source": {"data": "A" * 5000}}
    messages = [{"role": "user", "content": "x" * 4000}]
    assert call_of(MESSAGES, system=[billing], messages=messages).prompt_estimate > 1000


@pytest.mark.parametrize(("kind", "counted"), [("text", True), ("base64", False)])
def test_a_text_document_counts_as_tokens(kind, counted):
    part = {"type": "document", "source": {"type": kind, "data": "x" * 4000}}
    call = call_of(MESSAGES, messages=[{"role": "user", "content": [part]}])
    assert (call.prompt_estimate > 1000) == counted


def test_a_waiting_call_keeps_bytes_and_short_names_only():
    unknown = {f"{number}{'x' * 1000}": 0 for number in range(500)}
    call = call_of(CHAT, stop_token_ids=[1000, 1001], opened={"a": 1}, **unknown)
    assert bytes(call.extras["stop_token_ids"]) == b"[1000,1001]"
    assert bytes(call.opted_in["opened"]) == b'{"a":1}'
    assert len(encode(call.dropped)) < 5000


def test_the_number_of_fields_is_bounded():
    many = dict.fromkeys(map(str, range(MAX_FIELDS + 1)), 0)
    for fields in (many, {"chat_template_kwargs": many}):
        with pytest.raises(ApiError, match="more than"):
            call_of(CHAT, **fields)


def with_part(part):
    fields = {"model": "m", "messages": [{"role": "user", "content": [part]}]}
    return rewrite(CHAT, fields, (), MediaRules((), str))


@pytest.mark.parametrize("opening", ["data:application/pdf;base64,", ""])
def test_an_attached_file_is_not_estimated_as_text(opening):
    file = {"filename": "a.pdf", "file_data": opening + "QUJD" * 100_000}
    for part in ({"type": "file", "file": file}, {"type": "input_file", **file}):
        assert with_part(part).prompt_estimate < 50


@pytest.mark.parametrize("name", ["file_url", "file_data"])
def test_a_files_url_needs_an_allowed_host(name):
    with pytest.raises(ApiError, match="media_hosts"):
        with_part({"type": "file", "file": {name: "http://elsewhere.test/a.pdf"}})


@pytest.mark.parametrize(("status", "code"), [(400, "invalid_prompt"), (502, "server_error")])
def test_a_responses_stream_says_whether_to_try_again(status, code):
    call = rewrite(RESPONSES, {"model": "m", "input": "Hi"}, (), MediaRules((), str))
    sent = RESPONSES.writer(call, "id", 0).error(ApiError(status, "upstream_error", "No."))
    assert data_of(sent.decode())[0]["response"]["error"]["code"] == code
