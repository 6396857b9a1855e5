"""Replicas whose every request takes a slot, a rate limit and a budget hold."""

import contextlib

import redis

from tests.e2e.replicas.cluster import assert_idle, budgets
from tests.support.site import JOURNAL_WINDOW, Site
from tests.support.waiting import until

# More borrowers than the pool has room for, so that there is always a queue.
CLIENTS = {"a1": 3, "a2": 1, "b1": 5}
POOL = "capacity = 6"


class Stage(Site):
    def __init__(self, lab, postgres, valkey, settings="", store="", size=3, pool=POOL, **options):
        self._valkey = valkey
        settings += valkey.block("2s")
        super().__init__(lab, postgres, store, settings, size=size, pool=pool, **options)

    def new_key(self, team):
        key = self.gateway.new_key(team, rpm=1_000_000, max_inflight=100)
        budget = {"kind": "key", "name": key["id"], "max_cost": 10**12, "unit": "tokens"}
        assert self.gateway.admin.put("/admin/budgets", json=budget).is_success
        return key

    def under_load(self, clients=CLIENTS, streams=0.5, pause=0.02, **manner):
        return super().under_load(clients, streams=streams, pause=pause, **manner)

    @contextlib.contextmanager
    def trial(self, refusals=(), **load):
        """Load, and then the verdict. The clients may be refused with these codes only."""
        with self.under_load(**load) as outcome:
            yield outcome
        print(
            f"\nserved {outcome.served.requests}, reported {outcome.reported.requests}, "
            f"refused {len(outcome.refused)}, cut off {len(outcome.cut_off)}, "
            f"lost {len(outcome.lost)} from the last {outcome.oldest_lost * 1000:.0f} ms"
        )
        assert outcome.faults(refusals) == [], outcome.cut_off
        assert outcome.oldest_lost <= JOURNAL_WINDOW
        self.assert_at_rest(exact=not outcome.killed_at)

    def assert_at_rest(self, exact=True):
        """After a kill, budgets may also count the requests whose records were lost."""
        assert_idle(self.replicas)
        until(lambda: not self._in_flight(), "the keys' counts of requests in flight")
        for replica in self.replicas:
            until(lambda r=replica: not r.metric("accounting_queue_length"), "the ledger")
            assert replica.metric("accounting_dropped_total") == 0
            assert replica.metric("accounting_failed_total") == 0
        rows = self.gateway.spend(**{"from": "2000-01-01", "group_by": "key"})
        used = {row["key"]: row["prompt_tokens"] + row["completion_tokens"] for row in rows}

        def agrees(replica):
            gaps = [budget["spent"] - used[budget["name"]] for budget in budgets(replica)]
            return min(gaps) >= 0 and not (exact and max(gaps))

        until(lambda: all(map(agrees, self.replicas)), "the budgets to equal the report")

    def _in_flight(self):
        """As Valkey counts them, for the sessions that live."""
        with redis.Redis("127.0.0.1", self._valkey.port, password=self._valkey.password) as store:
            sessions = [name for key in store.keys("*:members") for name in store.hkeys(key)]
            ours = (store.keys(f"*:rates:{key['id']}") for key in self.keys.values())
            counts = (store.hmget(name, sessions) for names in ours for name in names)
            return any(float(count or 0) for each in counts for count in each)
