"""The simulated engine gets each recorded request, and must answer in the shape that vLLM did."""

import json
import re
from itertools import groupby

import httpx
import pytest

from tests.support import captures
from tests.support.audio import tone
from tests.support.sim_engine import running_engine

NOT_APPLICABLE = {
    "chat-kv-transfer-prompt-token-ids": "there is no KV transfer, and tokens have no ids",
    "error-image-on-text-model": "images are accepted, so that media rules can be tested",
    "error-text-part-with-uuid-read-as-image": "likewise",
    "error-route-not-served": "every model embeds; the 404 is checked on another path",
    "error-tool-without-parser": "the engine acts as one started with a tool parser",
}
# The real model rambled past its limit. The simulated one is brief, so it gets less room.
CHANGES = {"chat-tool-truncated": {"max_tokens": 3}, "messages-tool-truncated": {"max_tokens": 3}}
# And the real one stopped short of its limit, where the simulated one says more.
CHANGES["transcription-stream"] = {"max_completion_tokens": "99"}
# Fields whose values must match as well as their types.
EXACT = {
    *("type", "object", "role", "model", "name", "index", "status", "code"),
    *("finish_reason", "stop_reason", "reason", "tool_choice"),
}
APPLICABLE = [name for name in captures.names() if name not in NOT_APPLICABLE]


def started(*flags):
    shared = ["--model", "smol", "--model", "embed", "--api-key", "test-key"]
    shared += ["--model", "rerank", "--model", "asr"]
    sizes = ["--max-model-len", "512", "--block-size", "128", "--step-seconds", "0"]
    with (
        running_engine(*shared, *sizes, *flags) as engine,
        httpx.Client(base_url=engine.url, trust_env=False, timeout=30) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def usual():
    yield from started()


@pytest.fixture(scope="module")
def without_flags():
    yield from started("--no-prompt-details", "--policy", "fcfs")


@pytest.fixture(scope="module")
def full():
    yield from started("--max-queued", "0")


def engine_for(name):
    if name.endswith("queue-full"):
        return "full"
    return "without_flags" if name.endswith(("without-details-flag", "without-policy")) else "usual"


def replay(client, capture):
    sent = capture.request
    if sent.headers.get("content-type", "").startswith("multipart/"):
        fields = sent.json() | CHANGES.get(capture.name, {})
        del fields["file"]  # a description of it
        key = {"authorization": sent.headers["authorization"]}
        return client.post(sent.path, headers=key, data=fields, files={"file": tone(2.2)})
    body = sent.body and json.dumps(sent.json() | CHANGES.get(capture.name, {}))
    return client.request(sent.method, sent.path, headers=sent.headers, content=body)


def runs(items):
    return [item for item, _ in groupby(items)]


def shape(value, key=None):
    if isinstance(value, dict):
        return {name: shape(member, name) for name, member in value.items()}
    if isinstance(value, list):
        return runs(map(shape, value))
    return value if key in EXACT else type(value).__name__


def events(body):
    """(name, data) for each event of a stream."""
    assert body.endswith(b"\n\n")
    for block in body.decode().removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        data = fields["data"]
        yield fields.get("event"), data if data == "[DONE]" else json.loads(data)


def stream_shape(body):
    """Runs of like events, kept apart by choice, since choices may interleave in any order."""
    lanes = {}
    for name, data in events(body):
        choices = data.get("choices") if isinstance(data, dict) else None
        event = (name, data if data == "[DONE]" else shape(data))
        lanes.setdefault(choices[0].get("index", 0) if choices else None, []).append(event)
    return {lane: runs(members) for lane, members in lanes.items()}


def usages(content_type, body):
    documents = (
        [data for _, data in events(body)] if "stream" in content_type else [json.loads(body)]
    )
    for document in filter(lambda each: isinstance(each, dict), documents):
        if usage := (document.get("response") or document.get("message") or document).get("usage"):
            yield usage


def totals(usage):
    """(prompt tokens, output tokens), however the API spells them."""
    inputs = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    prompt = sum(usage.get(key, 0) for key in (*inputs, "cache_creation_input_tokens"))
    return prompt, usage.get("completion_tokens", usage.get("output_tokens", 0))


def series(page):
    """Each metric's name with its label names; histograms are left out."""
    found = re.findall(r"^(vllm:\w+)\{(.*)\} ", page, re.MULTILINE)
    return {
        name: set(re.findall(r'(\w+)="', labels))
        for name, labels in found
        if "_seconds" not in name
    }


@pytest.mark.parametrize("name", [name for name in APPLICABLE if not name.startswith("metrics")])
def test_the_answer_has_the_recorded_shape(name, request):
    capture = captures.load(name)
    recorded = capture.response
    answer = replay(request.getfixturevalue(engine_for(name)), capture)
    assert answer.status_code == recorded.status
    if not recorded.body:
        assert answer.content == b""
        return
    assert answer.headers["content-type"] == recorded.headers["content-type"]
    if "stream" in recorded.headers["content-type"]:
        assert stream_shape(answer.content) == stream_shape(recorded.body)
    else:
        assert shape(answer.json()) == shape(recorded.json())


def has_usage(name):
    return re.search(rb'"usage":\{(?!"type":"duration")', captures.load(name).response.body)


@pytest.mark.parametrize("name", list(filter(has_usage, APPLICABLE)))
def test_usage_adds_up_as_recorded(name, request):
    capture = captures.load(name)
    answer = replay(request.getfixturevalue(engine_for(name)), capture)
    content_type = answer.headers["content-type"]
    ours = list(usages(content_type, answer.content))
    theirs = list(usages(content_type, capture.response.body))
    for reports in (ours, theirs):
        assert len({totals(usage)[0] for usage in reports}) == 1
        for usage in reports:
            assert usage.get("total_tokens", sum(totals(usage))) == sum(totals(usage))
    # Answers cut at the same limit must have counted alike, chunk by chunk.
    cut = re.search(rb'reason":"(length|max_tokens|max_output_tokens)"', capture.response.body)
    if cut and name not in CHANGES:
        assert [totals(usage)[1] for usage in ours] == [totals(usage)[1] for usage in theirs]


def test_cached_tokens_are_split_off_as_recorded(usual):
    replay(usual, captures.load("messages-stream-cached"))
    for name in ("messages-stream-cached", "chat-stream-cached"):
        capture = captures.load(name)
        ours, theirs = (
            list(usages("stream", body))[-1]
            for body in (replay(usual, capture).content, capture.response.body)
        )
        for key in (
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "prompt_tokens_details",
        ):
            assert ours.get(key) == theirs.get(key)


@pytest.mark.parametrize("name", ["metrics", "metrics-saturated"])
def test_metrics_have_the_recorded_names_and_labels(name, usual):
    capture = captures.load(name)
    answer = replay(usual, capture)
    assert answer.headers["content-type"] == capture.response.headers["content-type"]
    ours = series(answer.text)
    for metric, labels in series(capture.response.body.decode()).items():
        if metric == "vllm:cache_config_info":
            assert {"block_size", "kv_cache_size_tokens"} <= ours[metric] <= labels
        else:
            assert ours[metric] == labels


def test_an_unknown_route_gets_the_recorded_404(usual):
    recorded = captures.load("error-route-not-served").response
    answer = usual.post("/v1/score", headers={"authorization": "Bearer test-key"}, json={})
    assert (answer.status_code, answer.json()) == (recorded.status, recorded.json())


@pytest.mark.parametrize("name", ["transcription", "transcription-verbose", "transcription-stream"])
def test_audio_is_measured_as_recorded(name, usual):
    capture = captures.load(name)
    measure = re.compile(rb'"(?:seconds|duration|prompt_tokens)":[0-9.]+')
    assert (
        measure.search(replay(usual, capture).content)[0]
        == (measure.search(capture.response.body)[0])
    )


def test_the_request_id_header_names_the_answer(usual):
    capture = captures.load("chat-request-id")
    assert replay(usual, capture).json()["id"] == capture.response.json()["id"]


def test_every_exception_names_a_capture():
    assert {*NOT_APPLICABLE, *CHANGES} <= set(captures.names())
