import asyncio

from prometheus_client.parser import text_string_to_metric_families

from fairgate.infra.telemetry.metrics import Metrics, always, combine, render
from fairgate.server.tasks import Tasks


def worker(number):
    metrics = Metrics()
    metrics.counter("calls_total", "", "org")[(f"o{number % 2}",)] += number
    metrics.histogram("wait", "", "", (1, 2)).observe((), number)
    metrics.sampled("capacity", "", "", lambda: [((), 16)])
    metrics.sampled("open", "", "", lambda: [((), number)], always)
    return metrics.snapshot()


def test_counts_are_summed_and_shared_gauges_are_not():
    text = render(combine(*map(worker, (1, 2, 3)))).decode()
    assert {
        (sample.name.removeprefix("fairgate_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("fairgate_")
    } == {
        ("calls_total", "o0"): 2,
        ("calls_total", "o1"): 4,
        ("wait_bucket", "1.0"): 1,
        ("wait_bucket", "2.0"): 2,
        ("wait_bucket", "+Inf"): 3,
        ("wait_count",): 3,
        ("wait_sum",): 6,
        ("capacity",): 16,
        ("open",): 6,
    }


async def test_a_job_runs_where_the_lead_is():
    runs, leader = asyncio.Queue(), 1
    replicas = [Tasks(lambda number=number: number == leader) for number in range(3)]
    for number, tasks in enumerate(replicas):
        tasks.repeat_on_one("job", lambda: 0.001, lambda number=number: runs.put(number))
    assert {await runs.get() for _ in range(5)} == {1}
    leader = 2
    while not runs.empty():
        runs.get_nowait()
    assert await runs.get() == 2
    for tasks in replicas:
        await tasks.close()
