"""Three gateway processes on one PostgreSQL, in front of a scripted upstream."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import Gateway, model_block, write_config
from tests.support.scripted import SSE_HEAD, chunk, events_of, hang, replay, send
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for, connect, request_bytes

COST = 0.000073  # of the recorded answer
POOL = 'capacity = 16\nreclaim = "cancel"\nreclaim_grace = "100ms"'
ENDLESS = send(SSE_HEAD, *map(chunk, events_of("chat-stream")[:2]), hang)


class Cluster:
    def __init__(self, lab, postgres, valkey_blocks):
        self.upstream = lab.scripted()
        common = lab.store(postgres) + model_block("m", self.upstream.url)
        files = [write_config(lab.path("replica"), common + b, pool=POOL) for b in valkey_blocks]
        with ThreadPoolExecutor() as threads:
            self.replicas = list(threads.map(lambda file: lab.own(Gateway(file)), files))
        wait_until_whole(self.replicas, 3 if len(set(valkey_blocks)) == 1 else 1)

    def __iter__(self):
        return iter(self.replicas)

    def __getitem__(self, index):
        return self.replicas[index % 3]

    def occupy(self, stack, replicas, key, each):
        """Streams that never end, running or waiting, until the stack closes them."""
        self.upstream.always(ENDLESS)
        request = request_bytes(CHAT, key, body_for(CHAT, stream=True))
        return [stack.enter_context(connect(r, request)) for r in replicas for _ in range(each)]

    def priorities(self):
        return [int(seen.headers["x-vllm-priority"]) for seen in self.upstream.seen]

    def at_once(self, key, number, admitted):
        """Each answer's error code. The upstream holds its answers until `admitted` are there."""
        gate = threading.Event()
        self.upstream.always(send(lambda _: gate.wait(60), replay("chat")))
        before = len(self.upstream.seen)
        with ThreadPoolExecutor(number) as threads:
            calls = [threads.submit(self[n].post, CHAT, body_for(CHAT), key) for n in range(number)]
            try:
                until(lambda: admitted(len(self.upstream.seen) - before, calls))
            finally:
                gate.set()
            return [call.result().json().get("error", {}).get("code") for call in calls]

    def budget(self, key, amount):
        budget = {"kind": "key", "name": key["id"], "max_cost": amount}
        assert self[0].admin.put("/admin/budgets", json=budget).is_success
        until(lambda: all(budget_of(each, key) for each in self))


def wait_until_whole(replicas, size=None):
    whole = {"status": "ok", "valkey": "ok", "replicas": size or len(replicas)}
    until(lambda: all(each.http.get("/healthz").json() == whole for each in replicas), "rejoining")


def by_role(replicas):
    """The holder of the pool's lease, then the others."""
    holder = until(lambda: [each for each in replicas if each.metric("pool_lease")])[0]
    return [holder, *(each for each in replicas if each is not holder)]


def assert_idle(replicas):
    wait_until_whole(replicas)
    for replica in replicas:
        replica.assert_nothing_held()
        assert replica.metric("queue_length") == 0
        until(lambda r=replica: not any(budget["held"] for budget in budgets(r)), "no holds")


def budgets(replica):
    return replica.admin.get("/admin/budgets").json()["budgets"]


def budget_of(replica, key):
    return next((each for each in budgets(replica) if each["name"] == key["id"]), None)


def load(replica):
    pool = replica.pool()
    return pool["inflight"], pool["queued"]
