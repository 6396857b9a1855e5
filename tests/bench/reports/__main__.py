"""A month's reports and budget totals on PostgreSQL, at a small and at a large number of records.

Each report is also added up from the records, which is both the control and the check.
"""

import asyncio
import contextlib
import os
import statistics
import time
from functools import partial
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from fairgate.infra.config import schema
from fairgate.infra.store import open_database
from fairgate.records.accounting.reports import Visibility, parse_query, render, spend
from fairgate.records.accounting.reports import totals as sources
from fairgate.records.accounting.reports.query import restriction
from fairgate.records.accounting.rollups import DAY_MS, ceiling_ms, money, scope_totals
from tests.bench.reports import month
from tests.support.postgres import Postgres, find_postgres

TARGET_SECONDS = 2
RUNS = 7
# Beyond this ratio between the two sizes, a difference is no longer noise.
TOLERATED_GROWTH = 1.5
LAST_DAY_MS = month.START_MS + (month.DAYS - 1) * DAY_MS
SEPTEMBER = ("2026-09-01", "2026-10-01")
# The groups, the period, and who asks.
REPORTS = {
    "`org,team`": ("org,team", SEPTEMBER, None),
    "`key,model`": ("key,model", SEPTEMBER, None),
    "`user,day`": ("user,day", SEPTEMBER, None),
    "`tag`": ("tag", SEPTEMBER, None),
    "`org,team`, noon to noon": (
        "org,team",
        ("2026-09-01T12:00:00Z", "2026-09-30T12:00:00Z"),
        None,
    ),
    "`key,model`, for one team's admin": (
        "key,model",
        SEPTEMBER,
        Visibility(teams=frozenset({"team-7"})),
    ),
}
SCOPES = {
    **{f"every {kind}, a month": (kind, month.START_MS, None) for kind in ("org", "team", "tag")},
    "every project, a month": ("project", month.START_MS, None),
    "every key, a month": ("key", month.START_MS, None),
    "200 keys, a month": ("key", month.START_MS, [f"key_{n:016}" for n in range(0, 2000, 10)]),
    "one key, a day": ("key", LAST_DAY_MS, [f"key_{7:016}"]),
}

sums_of = attrgetter(
    "requests",
    "estimated",
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "gpu_hours",
    "usd",
)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


async def timed(work):
    start = time.perf_counter()
    result = await work()
    return time.perf_counter() - start, result


@contextlib.asynccontextmanager
async def new_store(postgres):
    with TemporaryDirectory() as folder:
        dsn = Path(folder, "dsn")
        await asyncio.to_thread(dsn.write_text, postgres.new_database())
        settings = schema.Store(kind="postgres", dsn_file=schema.SecretRef("file", str(dsn)))
        db = await open_database(settings, dsn.parent)
        try:
            yield db
        finally:
            await db.close()


async def bulk_load_is_faithful(postgres):
    async with new_store(postgres) as bulk, new_store(postgres) as real:
        await month.bulk_load(bulk, per_day=20_000, days=2)
        await month.copy_through_the_ledger(bulk, real)
        same = await month.rollups(bulk) == await month.rollups(real)
    print(f"The bulk load's roll-ups equal the ledger's, row for row, on 40,000 records: {same}")
    return same


async def load(db, rows):
    seconds, _ = await timed(partial(month.bulk_load, db, -(-rows // month.DAYS)))
    # What autovacuum would have done in the course of a month.
    await db.fetch("VACUUM ANALYZE", timeout=month.TIMEOUT)
    print(f"Loaded in {seconds:.0f} s:")
    for table in ("usage_records", "usage_days", "scope_days"):
        sql = f"SELECT COUNT(*), pg_size_pretty(pg_total_relation_size('{table}')) FROM {table}"
        count, size = (await db.scan(sql, timeout=month.TIMEOUT))[0]
        print(f"  {table}: {count:,} rows, {size}", flush=True)


async def from_records(db, query, visible):
    """Each group's totals, without the groups, in a fixed order."""
    condition, arguments = restriction(visible)
    period = ceiling_ms(query.start), ceiling_ms(query.end)
    sql = sources.from_records(query.group_by, condition)
    rows = await db.scan(sql, *period, *arguments, timeout=month.TIMEOUT)
    return sorted((*map(int, row[-9:-4]), *money(row[-4:])) for row in rows)


async def measure_report(db, name, group_by, period, visible):
    query = parse_query(start=period[0], end=period[1], group_by=group_by, format=None)

    async def answer():
        report = await spend(db, query, visible)
        render(report, "json")
        return report.rows

    runs = [await timed(answer) for _ in range(RUNS)]
    seconds, lines = [taken for taken, _ in runs], runs[0][1]
    control, expected = await timed(partial(from_records, db, query, visible))
    same = sorted(map(sums_of, lines)) == expected
    times = (f"{value:.2f} s" for value in (statistics.median(seconds), max(seconds), control))
    print_row(name, f"{len(lines):,}", *times, same)
    return same and statistics.median(seconds) < TARGET_SECONDS


async def measure_scope(small, large, name, arguments):
    times = {small: [], large: []}
    # In turns, so that whatever else the machine does falls on both alike.
    for _ in range(3 * RUNS):
        for db, taken in times.items():
            seconds, totals = await timed(partial(scope_totals, db, *arguments))
            taken.append(seconds)
    before, after = map(statistics.median, times.values())
    print_row(name, f"{len(totals):,}", f"{before * 1000:.1f} ms", f"{after * 1000:.1f} ms")
    return bool(totals) and after < before * TOLERATED_GROWTH + 0.001


async def run(postgres, rows):
    few = month.ROUND * month.DAYS
    sound = [await bulk_load_is_faithful(postgres)]
    async with new_store(postgres) as small, new_store(postgres) as large:
        await load(small, few)
        await load(large, rows)
        print_head("Report", "Rows", "Median", "Slowest", "Control: from records", "Equal")
        sound += [await measure_report(large, name, *case) for name, case in REPORTS.items()]
        print_head("Budget totals", "Rows", f"{few:,} records", f"{rows:,} records")
        sound += [await measure_scope(small, large, name, case) for name, case in SCOPES.items()]
        version = (await large.fetch("SHOW server_version"))[0][0]
    print(f"\nPostgreSQL {version}, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    return all(sound)


@click.command()
@click.option(
    "--rows", type=click.IntRange(month.ROUND * month.DAYS), default=10_000_000, show_default=True
)
def main(rows):
    with Postgres(find_postgres()) as postgres:
        raise SystemExit(not asyncio.run(run(postgres, rows)))


if __name__ == "__main__":
    main()
