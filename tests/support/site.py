"""Gateways on PostgreSQL in front of a simulated engine, to be put under load and broken."""

import asyncio
import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import asyncpg

from tests.support.processes import Gateway, model_block, write_config
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for
from tests.support.witnesses import Outcome, Tally, minus, total, witness

CLIENTS = {"a1": 8, "a2": 4, "b1": 4}
JOURNAL_WINDOW = 0.1


class Site:
    """Only the model "m" is counted. `route` may change the DSN that the gateways get."""

    def __init__(
        self, lab, postgres, store="", settings="", *, size=1, start=Gateway, route=str, **options
    ):
        self.postgres, self.dsn, self.engine = postgres, postgres.new_database(), lab.engine()
        (dsn := lab.path("dsn")).write_text(route(self.dsn))
        settings += f'\nstore {{\nkind = "postgres"\ndsn_file = "{dsn}"\n{store}\n}}'
        settings += model_block("m", self.engine.url)
        files = [write_config(lab.path("gateway"), settings, **options) for _ in range(size)]
        with ThreadPoolExecutor() as threads:
            self.replicas = list(threads.map(lambda file: lab.own(start(file)), files))
        self.gateway = self.replicas[0]
        self.keys = {team: self.new_key(team) for team in CLIENTS}
        self.warm_up()

    def warm_up(self):
        """Every gateway has every key in its cache."""
        for replica, key in itertools.product(self.replicas, self.keys.values()):
            assert replica.post(CHAT, body_for(CHAT), key["key"]).is_success

    def new_key(self, team):
        return self.gateway.new_key(team)

    @contextlib.contextmanager
    def under_load(self, clients=CLIENTS, doors=None, **manner):
        """The outcome is complete once the block has ended, with every gateway running again."""
        served, reported, known = self.served(), self.reported(), dict(self.records())
        outcome, stop = Outcome(), threading.Event()
        keys = [self.keys[team]["key"] for team, count in clients.items() for _ in range(count)]
        ports = itertools.cycle([door.port for door in doors or self.replicas])
        with ThreadPoolExecutor(len(keys)) as threads:
            runs = [
                threads.submit(witness, next(ports), key, seed, stop, outcome, **manner)
                for seed, key in enumerate(keys)
            ]
            try:
                yield outcome
            finally:
                stop.set()
        for run in runs:
            run.result()
        for replica in self.replicas:
            if replica.process.poll() is not None:
                assert outcome.killed_at, f"a gateway has ended:\n{replica.output()}"
                replica.start()
        outcome.served = minus(self.served(), served)
        outcome.reported = minus(self.reported(), reported)
        outcome.records = [record for record in self.records() if record[0] not in known]

    @contextlib.contextmanager
    def store_down(self):
        self.postgres.stop()
        try:
            yield
        finally:
            self.postgres.start()

    def kill(self, outcome, replica=None):
        outcome.killed_at = time.monotonic()
        (replica or self.gateway).kill()

    def served(self):
        until(lambda: not any(map(self.engine.state().get, ["running", "waiting"])), "the engine")
        state = self.engine.state()
        return Tally(state["finished"], state["prompt_tokens"], state["completion_tokens"])

    def reported(self, model="m"):
        # Each stores its records before it reports. A connection from before an outage fails once.
        for replica in self.replicas:
            until(lambda r=replica: r.admin.get("/admin/spend").is_success, "the store")
        rows = self.gateway.spend(**{"from": "2000-01-01", "group_by": "model"})
        return total(Tally(*map(row.get, Tally._fields)) for row in rows if row["model"] == model)

    def records(self):
        sql = "SELECT id, prompt_tokens, completion_tokens FROM usage_records WHERE model = 'm'"
        return [(request, Tally(1, *tokens)) for request, *tokens in self.query(sql)]

    def query(self, sql):
        async def fetch():
            connection = await asyncpg.connect(self.dsn)
            try:
                return await connection.fetch(sql)
            finally:
                await connection.close()

        return asyncio.run(fetch())


def more_answers(outcome, count=50):
    wanted = len(outcome.answers) + count
    until(lambda: len(outcome.answers) >= wanted, "answers", 60)
