"""The latency that sharing through Valkey adds: `python -m tests.bench.replicas`.

One client calls a single gateway, a pool's holder and another replica by turns, so that whatever
else the machine does falls on all three. Exits with 1 if a median grows by 1 ms or more.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter, sleep

import psutil

from tests.support.processes import Gateway, model_block, write_config
from tests.support.scripted import ScriptedUpstream
from tests.support.valkey import ValkeyServer, find_valkey
from tests.support.wire import CHAT, body_for

TARGET_MS = 1.0
TURN = 50  # requests in a row to one gateway
BODY = json.dumps(body_for(CHAT)).encode()


def make_key(gateway, limited):
    key = gateway.new_key(**({"rpm": 10**8, "tpm": 10**9} if limited else {}))
    if limited:
        budget = {"kind": "key", "name": key["id"], "max_cost": 10**6}
        gateway.admin.put("/admin/budgets", json=budget).raise_for_status()
    return key["key"]


def call(http, key):
    started = perf_counter()
    http.request("POST", CHAT, BODY, {"x-api-key": key})
    response = http.getresponse()
    response.read()
    assert response.status == 200
    took = perf_counter() - started
    sleep(0.001)  # so that this request's settling is not charged to the next
    return 1000 * took


def measure(gateways, limited, requests):
    """For each gateway: the milliseconds of each request, and the CPU time of them all."""
    keys = {name: make_key(gateway, limited) for name, gateway in gateways.items()}
    processes = psutil.Process().children()
    times, cpu = {name: [] for name in gateways}, dict.fromkeys(gateways, 0.0)

    def used():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    with ExitStack() as stack:
        connections = {
            name: stack.enter_context(closing(HTTPConnection("127.0.0.1", gateway.port)))
            for name, gateway in gateways.items()
        }
        for _ in range(requests // TURN):
            for name, http in connections.items():
                before = used()
                times[name] += [call(http, keys[name]) for _ in range(TURN)]
                cpu[name] += used() - before
    return times, cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=3000, help="for each row")
    requests, worst = max(parser.parse_args().requests, TURN), 0.0
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = model_block("m", stack.enter_context(closing(ScriptedUpstream())).url)
        valkey = stack.enter_context(ValkeyServer(find_valkey()))
        shared = f'state_dir = "{folder / "state"}"\n' + valkey.block()
        gateways = {}
        for name, settings in (("one process", ""), ("the holder", shared), ("another", shared)):
            gateways[name] = Gateway(write_config(folder / name, model + settings))
            stack.callback(gateways[name].stop)
        assert gateways["the holder"].metric("pool_lease") == 1
        print(
            "| Key | Replica | Median, ms | Added | p99 | CPU, ms a request |\n" + "|---" * 6 + "|"
        )
        for label, limited in (("plain", False), ("rate limits and a budget", True)):
            times, cpu = measure(gateways, limited, requests)
            for name, each in times.items():
                added = median(each) - median(times["one process"])
                worst = max(worst, added)
                row = (
                    median(each),
                    added,
                    quantiles(each, n=100)[98],
                    1000 * cpu[name] / len(each),
                )
                print(f"| {label} | {name} | " + " | ".join(f"{n:.2f}" for n in row) + " |")
    print(f"{'met' if worst < TARGET_MS else 'MISSED'}: {worst:.2f} ms added, of {TARGET_MS:g} ms")
    return worst >= TARGET_MS


if __name__ == "__main__":
    sys.exit(main())
