"""Accounting through a PostgreSQL outage and `kill -9` of the gateway, both under load.

Three witnesses are compared after each fault: the engine's own totals, the answers that clients
received, and the gateway's report with the records behind it.
"""

import contextlib
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from tests.e2e.conftest import Lab
from tests.support.postgres import Postgres, find_postgres
from tests.support.site import JOURNAL_WINDOW, Site

BUSY_SECONDS = 3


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
    oldest = outcome.oldest_lost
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
        postgres = stack.enter_context(Postgres(find_postgres()))
        site = Site(Lab(Path(folder), stack), postgres, "fail_closed = false")
        sound = [show(*result) for result in run_faults(site, seconds)]
    raise SystemExit(not all(sound))


if __name__ == "__main__":
    main()
