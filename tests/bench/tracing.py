"""What traces cost: the gateway's CPU time for a request, with and without them.

Three gateways take the same requests by turns. Exits with 1 if unsampled ones cost over 10% more.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.e2e.conftest import Lab
from tests.support.collector import HttpCollector
from tests.support.processes import model_block
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for, connect, read_response, request_bytes

ROUND = 100
MOST = 1.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    rounds = max(parser.parse_args().requests // ROUND, 1)
    with ExitStack() as stack:
        lab = Lab(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        collector, models = (
            stack.enter_context(HttpCollector()),
            model_block("m", lab.scripted().url),
        )
        block = f'tracing {{\nendpoint = "{collector.url}"\ninsecure = true\nsample_ratio = %d\n}}'
        blocks = {"no block": "", "unsampled": block % 0, "sampled": block % 1}
        gateways = {name: lab.gateway(models + each) for name, each in blocks.items()}

        def run(rounds):
            for _ in range(rounds):
                for gateway in gateways.values():
                    request = request_bytes(CHAT, gateway.key(), body_for(CHAT))
                    with connect(gateway) as connection:
                        for _ in range(ROUND):
                            connection.sendall(request)
                            assert read_response(connection)[0] == 200
            sampled = gateways["sampled"]
            spans = 4 * sampled.metric("requests_total")
            until(lambda: sampled.metric("trace_spans_total", outcome="sent") == spans, "the spans")
            return [sum(psutil.Process(g.process.pid).cpu_times()[:2]) for g in gateways.values()]

        costs = [(b - a) / (rounds * ROUND) for a, b in zip(run(2), run(rounds), strict=True)]
    for name, cost in zip(gateways, costs, strict=True):
        print(f"{name:10} {cost * 1e6:6.0f} µs  {cost / costs[0]:.2f}")
    return int(costs[1] > MOST * costs[0])


if __name__ == "__main__":
    sys.exit(main())
