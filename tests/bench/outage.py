"""Accounting through a PostgreSQL outage and `kill -9` of the gateway, both under load.

Three witnesses are compared after each fault: the engine's own totals, the answers that clients
received, and the gateway's report with the records behind it.
"""

import asyncio
import contextlib
import json
import random
import threading
import time
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import asyncpg
import click

from tests.support.postgres import Postgres, find_postgres
from tests.support.processes import Gateway, SimulatedEngine, model_block, write_config
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for

CLIENTS = {"a1": 8, "a2": 4, "b1": 4}
JOURNAL_WINDOW = 0.1
BUSY_SECONDS = 3


class Tally(NamedTuple):
    requests: int
    prompt_tokens: int
    completion_tokens: int


class Answer(NamedTuple):
    id: str
    at: float
    tally: Tally


def total(tallies):
    return Tally(*map(sum, zip(Tally(0, 0, 0), *tallies, strict=True)))


def minus(one, other):
    return Tally(*(a - b for a, b in zip(one, other, strict=True)))


@dataclass
class Outcome:
    answers: list[Answer] = field(default_factory=list)
    refused: list[int] = field(default_factory=list)
    cut_off: list[Exception] = field(default_factory=list)  # at most one for each client
    killed_at: float = 0
    served: Tally | None = None
    reported: Tally | None = None
    records: list[tuple[str, Tally]] = field(default_factory=list)

    @property
    def lost(self):
        """Answers that have no record."""
        stored = dict(self.records)
        return [answer for answer in self.answers if answer.id not in stored]

    @property
    def duplicates(self):
        return len(self.records) - len(dict(self.records))

    def faults(self):
        """Whatever is wrong, leaving aside how old the lost answers were."""
        stored, lost = dict(self.records), self.lost
        unexplained = minus(self.served, total([self.reported, *(a.tally for a in lost)]))
        checks = {
            "requests were refused": self.refused,
            "requests are recorded twice": self.duplicates,
            "the report differs from the records": self.reported != total(stored.values()),
            "a record differs from its answer": any(
                stored.get(answer.id, answer.tally) != answer.tally for answer in self.answers
            ),
            "more is reported than was served": min(unexplained) < 0,
            "more is missing than was in flight": unexplained.requests > len(self.cut_off),
            "something is missing without a kill": not self.killed_at
            and (self.cut_off or self.reported != self.served),
        }
        return [fault for fault, found in checks.items() if found]


class Site:
    """A gateway on PostgreSQL, in front of a simulated engine."""

    def __init__(self, folder, stack, postgres, store="", settings=""):
        self.postgres, self.dsn = postgres, postgres.new_database()
        self.engine = SimulatedEngine(folder / "engine.log")
        stack.callback(self.engine.stop)
        (folder / "dsn").write_text(self.dsn)
        settings += (
            f'\nstore {{\nkind = "postgres"\ndsn_file = "dsn"\nfail_closed = false\n{store}\n}}'
        )
        self.gateway = Gateway(write_config(folder, model_block("m", self.engine.url) + settings))
        stack.callback(self.gateway.stop)
        self.keys = [self.gateway.key(team) for team, n in CLIENTS.items() for _ in range(n)]
        for key in set(self.keys):
            assert self.gateway.post(CHAT, body_for(CHAT), key).is_success

    @contextlib.contextmanager
    def under_load(self):
        """The outcome is complete once the block has ended, with the gateway running again."""
        served, reported, known = self._served(), self._reported(), len(self._records())
        outcome, stop = Outcome(), threading.Event()
        clients = [
            threading.Thread(target=_client, args=(self.gateway.port, key, seed, stop, outcome))
            for seed, key in enumerate(self.keys)
        ]
        for client in clients:
            client.start()
        try:
            yield outcome
        finally:
            stop.set()
            for client in clients:
                client.join()
        if outcome.killed_at:
            self.gateway.start()
        outcome.served = minus(self._served(), served)
        outcome.reported = minus(self._reported(), reported)
        outcome.records = self._records()[known:]

    @contextlib.contextmanager
    def store_down(self):
        self.postgres.stop()
        try:
            yield
        finally:
            self.postgres.start()

    def kill(self, outcome):
        outcome.killed_at = time.monotonic()
        self.gateway.kill()

    def _served(self):
        until(lambda: not any(map(self.engine.state().get, ["running", "waiting"])), "the engine")
        state = self.engine.state()
        return Tally(state["finished"], state["prompt_tokens"], state["completion_tokens"])

    def _reported(self):
        # A connection from before an outage fails once.
        until(lambda: self.gateway.admin.get("/admin/spend").is_success, "the store")
        rows = self.gateway.spend(**{"from": "2000-01-01"})
        return total(Tally(*map(row.get, Tally._fields)) for row in rows)

    def _records(self):
        async def fetch():
            connection = await asyncpg.connect(self.dsn)
            sql = "SELECT id, prompt_tokens, completion_tokens FROM usage_records ORDER BY time_ms"
            try:
                return await connection.fetch(sql)
            finally:
                await connection.close()

        return [(request, Tally(1, *tokens)) for request, *tokens in asyncio.run(fetch())]


def _client(port, key, seed, stop, outcome):
    lengths = random.Random(seed)
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=60)) as http:
        while not stop.is_set():
            body = json.dumps(body_for(CHAT, f"[tokens={lengths.randint(10, 40)}]"))
            try:
                http.request("POST", CHAT, body.encode(), {"x-api-key": key})
                response = http.getresponse()
                text = response.read()
            except (OSError, HTTPException) as error:
                return outcome.cut_off.append(error)
            if response.status != 200:
                outcome.refused.append(response.status)
                continue
            usage = json.loads(text)["usage"]
            tally = Tally(1, usage["prompt_tokens"], usage["completion_tokens"])
            outcome.answers.append(
                Answer(response.headers["x-request-id"], time.monotonic(), tally)
            )


def run_faults(site, seconds):
    with site.under_load() as outcome:
        time.sleep(BUSY_SECONDS)
        with site.store_down():
            time.sleep(seconds)
        time.sleep(BUSY_SECONDS)
    yield f"PostgreSQL stopped for {seconds} s", outcome
    with site.under_load() as outcome:
        time.sleep(BUSY_SECONDS)
        site.kill(outcome)
    yield "`kill -9`", outcome
    with site.under_load() as outcome:
        time.sleep(BUSY_SECONDS)
        with site.store_down():
            time.sleep(seconds)
            site.kill(outcome)
    yield f"`kill -9` after {seconds} s without PostgreSQL", outcome


def show(name, outcome):
    """Prints a row, and returns whether the promise held."""
    oldest = max((outcome.killed_at - answer.at for answer in outcome.lost), default=0)
    faults = outcome.faults() + ["a lost record is too old"] * (oldest > JOURNAL_WINDOW)
    tallies = (" / ".join(f"{n:,}" for n in tally) for tally in (outcome.served, outcome.reported))
    counts = len(outcome.refused), len(outcome.cut_off), len(outcome.lost)
    cells = name, *tallies, *counts, f"{oldest * 1000:.0f} ms", outcome.duplicates
    print("|", " | ".join(map(str, cells)), "|", "; ".join(faults) or "none", "|", flush=True)
    return not faults


@click.command()
@click.option("--seconds", default=30, show_default=True, help="The length of an outage.")
def main(seconds):
    print("Totals are requests / prompt tokens / completion tokens.\n")
    head = ["Fault", "Engine served", "Reported", "Refused", "In flight", "Answered but lost"]
    head += ["Oldest lost", "Duplicates", "Faults"]
    print("|", " | ".join(head), "|\n" + "|---" * len(head) + "|")
    with TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        site = Site(Path(folder), stack, stack.enter_context(Postgres(find_postgres())))
        sound = [show(*result) for result in run_faults(site, seconds)]
    raise SystemExit(not all(sound))


if __name__ == "__main__":
    main()
