"""Roll-ups against sums made from the records in Python, and what retention does to both."""

import asyncio
import random
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from datetime import UTC, datetime

import pytest

from fairgate.infra.store import StoreError, open_database
from fairgate.infra.store.postgres import POOL_SIZES
from fairgate.records.accounting import retention
from fairgate.records.accounting import rollups as scopes
from fairgate.records.accounting.record import decode, encode
from fairgate.records.accounting.replay import BatchWriter
from fairgate.records.accounting.reports import Query, Visibility, spend
from fairgate.records.accounting.reports.query import GROUPS
from fairgate.records.accounting.retention import prune_usage
from fairgate.records.accounting.rollups import DAY_MS, Totals, scope_totals
from fairgate.wire.errors import ApiError
from tests.unit.records.accounting.samples import HALF_LIFE, TIME_MS, record, store, stored

DAY = DAY_MS / 1000
NOON = DAY_MS // 2

only_sqlite = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
only_postgres = pytest.mark.parametrize("store_settings", ["postgres"], indirect=True)


def varied(count=400):
    """Four days of records, with many on either side of a midnight or a noon."""
    pick = random.Random(count)
    choices = {
        "org": ["north", "south"],
        "team": ["optics", "ice", "Ice"],
        "project": ["", "lens"],
        "key_id": ["key_1", "key_2"],
        "user_id": ["", "usr_1", "usr_2"],
        "model": ["small", "a/b é"],
        "pool": ["", "gpus"],
        "unit": ["gpu_hours", "usd"],
        "tags": [(), ("a",), ("a_b",), ("b", "a"), ("a", "A", "a", "a.b")],
        "borrowed": [False, True],
        "estimated": [False, True],
        "cost": [0, 1, 2**32 - 1, 10**13, 2**63 - 1],
        "prompt_tokens": [0, 7, 2**31 - 1],
        "time_ms": [TIME_MS + half * NOON + ms for half in range(8) for ms in (0, 1, NOON - 1)],
    }
    return [record(n, **{k: pick.choice(v) for k, v in choices.items()}) for n in range(count)]


def moment(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC)


def sums(records):
    cost = Counter()
    for each in records:
        cost[each.unit] += each.cost
    prompt, completion, cached, estimated = (
        sum(getattr(each, name) for each in records)
        for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "estimated")
    )
    return len(records), prompt, completion, cached, cost["gpu_hours"], cost["usd"], estimated


def summed(records, group_by, start=0, end=4 * DAY_MS):
    groups = defaultdict(list)
    for each in records:
        labels = {
            "key": each.key_id,
            "user": each.user_id,
            "day": f"{moment(each.time_ms):%Y-%m-%d}",
            "borrowed": str(each.borrowed).lower(),
        }
        for tag in set(each.tags) or [""] if "tag" in group_by else [""]:
            labels["tag"] = tag
            group = tuple(labels[n] if n in labels else getattr(each, n) for n in group_by)
            if start <= each.time_ms - TIME_MS < end:
                groups[group].append(each)
    return [(group, *sums(groups[group])) for group in sorted(groups)]


async def reported(db, group_by, start=0, end=4 * DAY_MS, visible=None):
    query = Query(moment(TIME_MS + start), moment(TIME_MS + end), tuple(group_by), "json")
    lines = (await spend(db, query, visible)).rows
    return [tuple(getattr(line, name) for name in line.__struct_fields__) for line in lines]


async def test_any_period_and_grouping_equals_the_records(db):
    records = varied()
    for start in range(0, len(records), 90):
        await store(db, records[max(0, start - 5) : start + 90])
    bounds = [0, 1, NOON, DAY_MS, 3 * DAY_MS - 1, 4 * DAY_MS]
    periods = [(start, end) for start in bounds for end in bounds if start < end]
    for group_by in [["org"], ["tag"], ["day", "tag", "borrowed"], ["user", "day"], list(GROUPS)]:
        for period in periods:
            assert await reported(db, group_by, *period) == summed(records, group_by, *period)


async def test_writers_that_overlap_count_each_record_once(db, store_settings, tmp_path):
    records = varied(150)
    others = [await open_database(store_settings, tmp_path / "state") for _ in range(2)]
    parts = [records[:100], records[50:], records[::7]]
    writers = [BatchWriter(each, batch_size=25, half_life=HALF_LIFE) for each in [db, *others]]
    await asyncio.gather(*(w.write(encode(part)) for w, part in zip(writers, parts, strict=True)))
    for other in others:
        await other.close()
    assert await reported(db, GROUPS) == summed(records, GROUPS)
    assert sum(t.requests for t in (await scope_totals(db, "org", TIME_MS, None)).values()) == 150


async def test_records_and_rollups_commit_together(db):
    async with db.transaction() as session:
        await session.execute("ALTER TABLE scope_days RENAME TO away")
    with pytest.raises(StoreError):
        await store(db, [record()])
    assert (await stored(db), await reported(db, ["org"])) == (0, [])


async def test_the_low_half_of_a_cost_carries(db):
    for number in range(3):
        await store(db, [record(number, cost=2**32 - 1)])
    assert await db.fetch("SELECT cost_high, cost_low FROM usage_days") == [(2, 2**32 - 3)]


async def test_a_reader_sees_what_matches_any_of_their_rights(db):
    await store(db, records := varied())
    crowd = frozenset(f"team-{n}" for n in range(40_000))
    for visible, rule in [
        (Visibility(), lambda r: False),
        (Visibility(user_ids=frozenset({""})), lambda r: False),
        (Visibility(orgs=frozenset({"south"})), lambda r: r.org == "south"),
        (Visibility(teams=crowd | {"ice"}), lambda r: r.team == "ice"),
        (
            Visibility(frozenset({"north"}), frozenset({"ice"}), frozenset({"usr_1"})),
            lambda r: r.org == "north" or r.team == "ice" or r.user_id == "usr_1",
        ),
    ]:
        expected = summed(list(filter(rule, records)), ["team", "tag"], NOON)
        assert await reported(db, ["team", "tag"], NOON, visible=visible) == expected


async def test_scope_totals_equal_the_records(db):
    await store(db, records := varied())
    for kind, names_of in {
        "org": lambda r: {r.org},
        "team": lambda r: {r.team},
        "project": lambda r: {f"{r.team}/{r.project}"} if r.project else (),
        "key": lambda r: {r.key_id},
        "tag": lambda r: set(r.tags),
    }.items():
        groups = defaultdict(list)
        for each in records:
            for name in names_of(each) if each.time_ms >= TIME_MS + DAY_MS else ():
                groups[name, each.model].append(each)
        expected = {key: Totals(*sums(v)[:3], *sums(v)[4:6]) for key, v in groups.items()}
        assert await scope_totals(db, kind, TIME_MS + DAY_MS, None) == expected
        first = min(expected)[0]
        only = {key: totals for key, totals in expected.items() if key[0] == first}
        for names in ([first], {first, "\0", *map(str, range(40_000))}):
            assert await scope_totals(db, kind, TIME_MS + DAY_MS, names) == only
    assert await scope_totals(db, "org", TIME_MS, []) == {}
    with pytest.raises(ValueError, match="midnight"):
        await scope_totals(db, "org", TIME_MS + 1, None)


async def test_scope_totals_do_not_wait_for_reports(db, store_settings):
    await store(db, [record()])
    async with AsyncExitStack() as reports:
        for _ in range(POOL_SIZES["report"] if store_settings.dsn_file else 1):
            await reports.enter_async_context(db._session("report", 60))
        for names in (None, ["key_1"], ["key_1", "key_2"]):
            assert list(await scope_totals(db, "key", TIME_MS, names)) == [("key_1", "small")]
        await reports.enter_async_context(db._session("poll", 60))
        assert await scope_totals(db, "key", TIME_MS, ["key_1"])


@only_sqlite
async def test_scope_totals_never_walk_through_earlier_days(db):
    for sql, names, searched in [
        (scopes._ALL, [], "kind=? AND day_ms>?"),
        (scopes._ONE, ["key_1"], "kind=? AND name=? AND day_ms>?"),
        (scopes._SOME, [["key_1", "key_2"]], "kind=? AND name=? AND day_ms>?"),
    ]:
        assert searched in str(await db.fetch(f"EXPLAIN QUERY PLAN {sql}", "key", 0, *names))


async def test_pruning_deletes_whole_days_and_keeps_their_totals(db, monkeypatch):
    monkeypatch.setattr(retention, "ROWS_PER_BATCH", 7)
    monkeypatch.setattr(retention, "PAUSE", 0)
    await store(db, records := varied())
    budgets = await scope_totals(db, "tag", TIME_MS, None)
    old = sum(each.time_ms < TIME_MS + 2 * DAY_MS for each in records)
    now = TIME_MS / 1000 + 3.9 * DAY
    assert await prune_usage(db, 10**12, now) == 0
    assert sum(await asyncio.gather(*(prune_usage(db, DAY, now) for _ in range(2)))) == old
    assert await prune_usage(db, DAY, now) == 0
    assert await stored(db) == len(records) - old
    assert await scope_totals(db, "tag", TIME_MS, None) == budgets
    for period in [(0, 4 * DAY_MS), (DAY_MS, 2 * DAY_MS + NOON), (2 * DAY_MS + 1, 3 * DAY_MS)]:
        assert await reported(db, GROUPS, *period) == summed(records, GROUPS, *period)
    for period, param in [((NOON, 4 * DAY_MS), "from"), ((0, 2 * DAY_MS - 1), "to")]:
        with pytest.raises(ApiError, match="before 2026-10-17") as caught:
            await reported(db, ["org"], *period)
        assert (caught.value.status, caught.value.param) == (400, param)


async def test_a_record_from_a_pruned_day_is_handed_back_and_not_counted(db, caplog):
    counted, never_seen = record(0), record(1, time_ms=TIME_MS + DAY_MS - 1)
    # Older than the retention too, but its day had nothing to delete.
    harmless = record(2, time_ms=TIME_MS + DAY_MS)
    await store(db, [counted])
    assert await prune_usage(db, DAY, TIME_MS / 1000 + 10 * DAY) == 1
    assert await prune_usage(db, 100 * DAY, TIME_MS / 1000 + 10 * DAY) == 0
    writer = BatchWriter(db, batch_size=10, half_life=HALF_LIFE)
    refused = await writer.write(encode([counted, harmless, never_seen]))
    assert decode(refused) == ([counted, never_seen], [])
    assert "2 usage records are from before 2026-10-16" in caplog.text
    assert await reported(db, ["day"]) == summed([counted, harmless], ["day"])


@only_postgres
async def test_a_replay_that_races_with_pruning_is_not_counted(db):
    await store(db, [record()])
    writer = BatchWriter(db, batch_size=10, half_life=HALF_LIFE)
    # The replay begins before the horizon moves, and finds its row gone.
    async with db.transaction() as session:
        await session.execute("DELETE FROM usage_records")
        replay = asyncio.create_task(writer.write(encode([record()])))
        while not await db.fetch("SELECT 1 FROM pg_locks WHERE NOT granted"):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await session.execute("UPDATE usage_horizon SET time_ms = $1", TIME_MS + DAY_MS)
    assert len(await replay) == 1
    assert await reported(db, ["org"]) == summed([record()], ["org"])
