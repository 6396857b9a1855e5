import pytest

from fairgate.admission.fairshare.messages import Gauges
from fairgate.proxy.upstreams.metrics import EngineMetrics, parse_metrics
from tests.support import captures


def page(name):
    return captures.load(name).response.body.decode()


def test_the_pages_of_a_real_engine():
    assert parse_metrics(page("metrics")) == EngineMetrics(
        running=0,
        waiting=0,
        finished=28,
        cache_queries=837,
        block_size=128,
        prefix_caching=True,
        by_rank=(Gauges(0, 0),),
    )
    saturated = parse_metrics(page("metrics-saturated"))
    assert (saturated.running, saturated.waiting, saturated.block_size) == (2, 13, None)
    assert saturated.by_rank == (Gauges(waiting=13, preemptions=0),)


def test_replicas_add_up_and_the_fullest_cache_counts():
    metrics = parse_metrics(
        "".join(
            f'vllm:{name}{{engine="{rank}",model_name="a}} b"}} {value}\n'
            for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
            for rank, value in enumerate([1, 0, 1])
        )
    )
    by_rank = (Gauges(1, 0), Gauges(0, 0), Gauges(1, 0))
    assert metrics == EngineMetrics(running=2, waiting=2, kv_usage=1, replicas=3, by_rank=by_rank)


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "1e308", "many", ""])
def test_a_gauge_without_a_usable_value_is_no_gauge(value):
    assert parse_metrics(f"vllm:num_requests_running 1\nvllm:num_requests_waiting {value}") is None
