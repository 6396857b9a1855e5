import pytest

from fairgate.admission.rates import RateLimiter, Rates
from fairgate.wire.errors import ApiError


def wait_for(limiter, rates, now, tokens=0):
    """Zero if the request is let in."""
    try:
        limiter.take("k", rates, tokens, now)
    except ApiError as error:
        return int(error.headers["retry-after"])
    return 0


def test_a_burst_and_then_an_even_rate():
    limiter, rates = RateLimiter(), Rates(rpm=6, burst=2)
    times = [0, 0, 0, 4, 10, 10, 1000, 1000, 1000]
    assert [wait_for(limiter, rates, now) for now in times] == [0, 0, 10, 6, 0, 10, 0, 0, 10]


def test_tokens_are_corrected_when_the_request_ends():
    limiter, rates = RateLimiter(), Rates(tpm=600)
    assert limiter.take("k", rates, 100, 0).headers()["x-ratelimit-remaining-tokens"] == "500"
    limiter.settle("k", 800, 0)
    assert [wait_for(limiter, rates, now, 100) for now in (0, 39, 40)] == [40, 1, 0]
    limiter.settle("k", -100, 40)
    assert wait_for(limiter, rates, 40, 100) == 0


def test_a_prompt_above_the_limit_passes_once_and_is_paid_off():
    limiter, rates = RateLimiter(), Rates(tpm=100)
    assert [wait_for(limiter, rates, now, 500) for now in (0, 1, 299, 300)] == [0, 60, 1, 0]


def test_a_refusal_takes_nothing():
    limiter, rates = RateLimiter(), Rates(rpm=2, burst=2, max_inflight=1)
    assert [wait_for(limiter, rates, 0) for _ in range(5)] == [0, 1, 1, 1, 1]
    limiter.settle("k", 0, 0)
    assert wait_for(limiter, rates, 0) == 0


def test_idle_keys_are_forgotten_but_busy_ones_are_not():
    limiter, rates = RateLimiter(), Rates(rpm=60, burst=60, max_inflight=1)
    limiter.take("k", rates, 0, 0)
    for number in range(50_000):
        limiter.take(str(number), rates, 0, number)
        limiter.settle(str(number), 0, number)
    assert len(limiter.keys) <= 10_000
    with pytest.raises(ApiError, match="in flight"):
        limiter.take("k", rates, 0, 50_000)
