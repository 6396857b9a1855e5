"""Two replicas that share answers through a real Valkey."""

from contextlib import suppress
from uuid import uuid4

import pytest
import redis

from tests.support.processes import model_block
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for


@pytest.fixture(scope="module")
def replicas(module_lab, postgres, valkey):  # noqa: F811
    upstream = module_lab.scripted()
    settings = model_block("m", upstream.url, pool=None) + module_lab.store(postgres)
    settings += valkey.block("2s") + 'cache {\n ttl = "100s"\n shared_wait = "1s"\n}'
    return module_lab.gateway(settings), module_lab.gateway(settings), upstream


@pytest.fixture
def server(valkey):  # noqa: F811
    with redis.Redis(port=valkey.port, host="127.0.0.1", password=valkey.password) as client:
        yield client


def how(gateway, body, team="a1"):
    response = gateway.post(CHAT, body, gateway.key(team))
    assert response.status_code == 200, response.text
    return response.headers["x-fairgate-cache"]


def stored(gateway, server):
    """A new request, and the name of its answer in Valkey."""

    def attempt():
        # On a busy machine a look-up can be late, and the tier then rests.
        before, body = set(server.keys("*:cache:*")), body_for(CHAT, uuid4().hex, temperature=0)
        assert how(gateway, body) == "miss"
        with suppress(AssertionError):
            return body, until(lambda: set(server.keys("*:cache:*")) - before, "it", 3).pop()

    return until(attempt, "an answer in Valkey")


def test_one_replicas_answer_is_the_others_hit_within_its_tenant(replicas, server):
    one, other, upstream = replicas
    stored(other, server)
    body, name = stored(one, server)
    calls = len(upstream.seen)
    assert [how(other, body) for _ in range(2)] == ["hit", "hit"]
    assert (len(upstream.seen), other.metric("cache_remote_hits_total")) == (calls, 1)
    assert 0 < server.ttl(name) <= 100
    assert how(other, body, "b1") == "miss"


def test_rubbish_in_valkey_is_a_miss(replicas, server):
    one, other, _ = replicas
    body, name = stored(one, server)
    server.set(name, b"\x93rubbish")
    errors = other.metric("cache_remote_errors_total")
    assert how(other, body) == "miss"
    assert other.metric("cache_remote_errors_total") > errors


def test_the_valkey_tier_fails_open_and_comes_back(replicas, server, valkey):  # noqa: F811
    one, other, _ = replicas
    body, _ = stored(one, server)
    errors = other.metric("cache_remote_errors_total")
    other.key()
    valkey.pause()
    try:
        assert [how(other, body) for _ in range(2)] == ["miss", "hit"]
        assert other.metric("cache_remote_errors_total") > errors
    finally:
        valkey.resume()
    stored(other, server)
    other.assert_nothing_held()
