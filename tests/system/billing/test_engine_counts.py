"""A call that ends early is billed what the engine's scheduler class counted for it."""

import contextlib
import json
import socket

import httpx
import pytest

from tests.support.processes import model_block
from tests.support.waiting import until
from tests.support.wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from tests.system.billing.calls import TOOLS

TEXT = "remarkable " * 100 + "[tokens=100000]"


def start(lab, *flags):
    """Returns a gateway that has learnt of the class, and its engine."""
    engine = lab.engine("--reclaim", "--step-seconds=0.004", *flags)
    models = model_block("m", engine.url) + model_block("direct", engine.url, pool=None)
    gateway = lab.gateway(models)
    key = gateway.new_key()["key"]

    def is_counted():
        gateway.post(CHAT, body_for(CHAT, "[tokens=1]"), key)
        return "&call=" in engine.http.get("/sim/requests").text

    until(is_counted, "the engine's report")
    return gateway, engine


@contextlib.contextmanager
def waiting_for(gateway, path, body, key):
    """Sends a request, and gives up on it when the block ends."""
    url, data = httpx.URL(gateway.url), json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: {url.host}\r\nauthorization: Bearer {key['key']}\r\n"
    head += f"content-type: application/json\r\ncontent-length: {len(data)}\r\n"
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}x-request-id: same\r\n\r\n{data}".encode())
        yield


def billed(gateway, key, requests=1):
    row = gateway.spent_by(key, requests)
    assert not row["estimated"]
    return row["prompt_tokens"], row["completion_tokens"], row["cached_tokens"]


def leave(gateway, engine, path, body, key):
    """Leaves once the engine has written something."""
    goal = engine.state()["completion_tokens"] + 20
    with waiting_for(gateway, path, body, key):
        until(lambda: engine.state()["completion_tokens"] > goal, "some output")


def last_tally(engine):
    tally = max(engine.http.get("/sim/tallies").json(), key=lambda each: each["ended"])
    return tally["read"], tally["written"]


def test_calls_with_tools_that_time_out_pay_for_what_was_done_for_each(lab):
    gateway, engine = start(lab, "--slots=1")
    running, queued = gateway.new_key(), gateway.new_key()
    bodies = {path: body_for(path, TEXT, "direct", tools=TOOLS[path]) for path in TOOLS}
    with waiting_for(gateway, CHAT, bodies[CHAT], running):
        until(lambda: engine.state()["completion_tokens"] > 20, "some output")
        with contextlib.ExitStack() as stack:
            for path in (CHAT, CHAT, MESSAGES, RESPONSES):
                stack.enter_context(waiting_for(gateway, path, bodies[path], queued))
            until(lambda: len(engine.state()["waiting"]) == 4, "a queue")
        assert billed(gateway, queued, 4) == (0, 0, 0)
    assert billed(gateway, running) == (*last_tally(engine), 0)
    gateway.assert_nothing_held()


def test_choices_share_their_prompt_and_a_list_pays_for_each_on_any_rank(lab):
    gateway, engine = start(lab, "--ranks=2")
    key = gateway.new_key()
    body = body_for(COMPLETIONS, TEXT, n=2, echo=True, max_tokens=50_000)
    leave(gateway, engine, COMPLETIONS, body | {"prompt": [f"a {TEXT}", f"b c {TEXT}"]}, key)
    assert billed(gateway, key) == (*last_tally(engine), 0)


@pytest.mark.parametrize(("flags", "cached"), [([], 96), (["--no-prompt-details"], 0)])
def test_a_cached_prompt_has_the_discount_of_a_finished_call(lab, flags, cached):
    gateway, engine = start(lab, *flags)
    for due in (0, cached):
        key = gateway.new_key()
        leave(gateway, engine, CHAT, body_for(CHAT, TEXT, stream=True), key)
        assert billed(gateway, key) == (*last_tally(engine), due)


def test_the_estimate_stands_if_the_engine_is_gone(lab):
    gateway, engine = start(lab)
    key = gateway.new_key()
    with gateway.stream(RESPONSES, body_for(RESPONSES, TEXT), key["key"]) as response:
        lines = response.iter_lines()
        assert any("output_text.delta" in line for line in lines)
        engine.kill()
        list(lines)
    row = gateway.spent_by(key)
    assert row["estimated"] == 1
    assert row["completion_tokens"]
    gateway.assert_nothing_held()


def test_a_whole_answer_is_not_streamed_from_an_engine_that_counts(lab):
    gateway, engine = start(lab)
    assert gateway.post(CHAT, body_for(CHAT, "[tokens=3]"), gateway.new_key()["key"]).is_success
    sent = engine.last_request()["body"]
    assert (sent["model"], sent.get("stream")) == ("served", None)
