import asyncio
import errno
import os
import random
import sys
import threading
from pathlib import Path

import msgspec
import pytest

from fairgate.infra.store import StoreError, open_database
from fairgate.records.accounting import journal
from fairgate.records.accounting import ledger as ledger_module
from fairgate.records.accounting.ledger import Ledger, LedgerStats
from fairgate.records.accounting.record import encode
from fairgate.records.accounting.shares import ShareUsage, load_share_usage
from tests.support.waiting import eventually
from tests.unit.records.accounting.samples import HALF_LIFE, TIME_MS, record, store, stored

only_sqlite = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
only_postgres = pytest.mark.parametrize("store_settings", ["postgres"], indirect=True)

# Adds records for ever. A number is printed once that many are known to be in the journal.
WRITER = """
import asyncio, itertools, pathlib, sys, msgspec
from fairgate.records.accounting.ledger import Ledger
from fairgate.infra.config import schema
from fairgate.infra.store import open_database
from tests.unit.records.accounting.samples import HALF_LIFE, record

async def main():
    settings, state = msgspec.json.decode(sys.argv[1], type=schema.Store), pathlib.Path(sys.argv[2])
    db = await open_database(settings, state)
    ledger = Ledger(db, journal_dir=state / "journal", settings=settings, half_life=HALF_LIFE)
    await ledger.start()
    for number in itertools.count():
        ledger.add(record(number))
        await asyncio.sleep(0.001)
        print(number + 1 - ledger._in_memory, ledger.stats().written, flush=True)

asyncio.run(main())
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state" / "journal"


@pytest.fixture
async def start(db, store_settings, folder):
    started = []

    async def start_ledger(db=db, journal_dir=folder, **settings):
        settings = msgspec.structs.replace(store_settings, **settings)
        started.append(Ledger(db, journal_dir=journal_dir, settings=settings, half_life=HALF_LIFE))
        await started[-1].start()
        return started[-1]

    yield start_ledger
    for ledger in started:
        await ledger.close()


@pytest.fixture
def full_disk(monkeypatch):
    def refuse(file, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(journal, "_write_durably", refuse)
    return monkeypatch


def add(ledger, numbers):
    for number in numbers:
        ledger.add(record(number))


async def share_total(db, now=TIME_MS / 1000):
    return sum(entry.amount for entry in await load_share_usage(db, half_life=HALF_LIFE, now=now))


async def rename_table(db, old, new):
    async with db.transaction() as session:
        await session.execute(f"ALTER TABLE {old} RENAME TO {new}")


async def break_store(db):
    await rename_table(db, "usage_records", "away")


async def mend_store(db):
    await rename_table(db, "away", "usage_records")


def leave_orphan(folder, data):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "draft").write_bytes(data)
    (folder / "draft").rename(folder / "1-dead.00000001.jsonl")


async def test_records_reach_the_store_by_themselves_and_leave_no_files(start, db, folder):
    ledger = await start(batch_size=700)
    add(ledger, range(3000))
    await eventually(lambda: ledger.stats() == LedgerStats(0, 3000, 0, 0))
    assert await stored(db) == 3000
    await ledger.close()
    assert list(folder.iterdir()) == []


async def test_every_field_is_stored_as_given(start, db):
    ledger = await start()
    given = record(project="p", cache_write_tokens=3, cost=2**63 - 1, priority=-7, borrowed=True)
    given.user_id, given.tags = "usr_1", ("b", "a", "b")
    ledger.add(given)
    await ledger.flush()
    rows = await db.fetch(f"SELECT {', '.join(given.__struct_fields__)} FROM usage_records")
    assert rows == [msgspec.structs.astuple(msgspec.structs.replace(given, tags="a,b"))]


@pytest.mark.parametrize("store_settings", ["memory"], indirect=True)
async def test_the_memory_store_needs_no_journal(start, db, tmp_path):
    ledger = await start(journal_dir=None, queue_size=1)
    add(ledger, range(50))
    assert ledger.accepting
    await eventually(lambda: ledger.stats() == LedgerStats(0, 50, 0, 0))
    assert await stored(db) == 50
    assert not (tmp_path / "state").exists()


async def test_repeats_are_stored_and_charged_once(start, db):
    ledger = await start()
    for numbers in [range(40), range(40), range(25, 70), [70, 70, 3, 71]]:
        add(ledger, numbers)
        await ledger.flush()
    assert ledger.stats() == LedgerStats(0, 72, 0, 0)
    assert (await stored(db), await share_total(db)) == (72, 72)


async def test_two_writers_keep_one_exact_total(start, db, store_settings, tmp_path):
    other_db = await open_database(store_settings, tmp_path / "state")
    one, other = await start(batch_size=50), await start(other_db, batch_size=70)
    for ledger, numbers in [(one, range(600)), (other, range(300, 900))]:
        for number in numbers:
            ledger.add(record(number, key_id=f"key_{number % 7}"))
    await asyncio.gather(one.flush(), other.flush())
    await other_db.close()
    assert one.stats().written + other.stats().written == 900
    assert (await stored(db), await share_total(db)) == (900, 900)


async def test_share_usage_decays_the_same_in_any_order(db):
    hour = 3_600_000
    records = [record(n, time_ms=TIME_MS - n * hour, share_usage=8.0) for n in range(4)]
    records += [record(4, time_ms=0), record(5, pool=""), record(6, key_id="b", share_usage=0.0)]
    random.Random(1).shuffle(records)
    for batch in (records[:3], records[3:4], records[4:]):
        await store(db, batch)
    assert await load_share_usage(db, half_life=HALF_LIFE, now=(TIME_MS + hour) / 1000) == [
        ShareUsage("gpus", "north", "optics", "key_1", pytest.approx(7.5, rel=1e-12))
    ]
    assert await share_total(db, now=0) == pytest.approx(15)

    await store(db, [record(7, time_ms=TIME_MS + 10**5 * hour)])
    assert await share_total(db, now=0) == 1


@only_postgres
async def test_an_outage_grows_the_journal_and_loses_nothing(start, db, postgres, folder):
    ledger = await start(queue_size=10)
    add(ledger, range(100))
    await ledger.flush()
    postgres.stop()
    try:
        for first in (100, 600):
            add(ledger, range(first, first + 500))
            with pytest.raises(StoreError):
                await ledger.flush()
        assert ledger.accepting
        assert ledger.stats() == LedgerStats(1000, 100, 0, 0)
        assert sum(path.read_bytes().count(b"\n") for path in folder.glob("*.jsonl")) == 1000
    finally:
        postgres.start()
    await eventually(lambda: ledger.stats() == LedgerStats(0, 1100, 0, 0))
    assert (await stored(db), await share_total(db)) == (1100, 1100)


@only_sqlite
async def test_a_live_journal_is_left_alone_until_its_owner_has_gone(start, db, monkeypatch):
    monkeypatch.setattr(ledger_module, "STORE_DELAY", 3600)
    first = await start()
    add(first, range(5))
    await break_store(db)
    with pytest.raises(StoreError):
        await first.flush()
    await mend_store(db)

    monkeypatch.setattr(ledger_module, "ORPHAN_INTERVAL", 0.02)
    second = await start()
    assert await stored(db) == 0
    await break_store(db)
    add(first, range(5, 9))
    await first.close()
    await mend_store(db)
    await eventually(lambda: second.stats().written == 9)
    assert first.stats().dropped == 0


async def test_a_killed_writer_is_repaired_by_the_next_start(start, db, store_settings, folder):
    arguments = ["-c", WRITER, msgspec.json.encode(store_settings), folder.parent]
    writer = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdout=asyncio.subprocess.PIPE, cwd=Path(__file__).parents[3]
    )
    journalled = written = 0
    try:
        while not 0 < written < journalled:
            journalled, written = map(int, (await writer.stdout.readline()).split())
    finally:
        writer.kill()
        await writer.communicate()

    await start()
    ids = [row[0] for row in await db.fetch("SELECT id FROM usage_records ORDER BY id")]
    assert len(ids) >= journalled
    assert ids == [record(number).id for number in range(len(ids))]
    assert await share_total(db) == len(ids)
    assert list(folder.glob(f"{writer.pid}-*")) == []


async def test_torn_and_corrupt_lines_are_kept_aside(start, db, folder):
    torn, corrupt = encode([record(9)])[:60], b"\0\0\xff rubbish"
    leave_orphan(folder, encode([record(1)]) + corrupt + b"\n" + encode([record(2)]) + torn)
    ledger = await start()
    assert ledger.stats() == LedgerStats(0, 2, 2, 0)
    assert await stored(db) == 2
    (kept,) = folder.glob("*.rejected")
    assert kept.read_bytes() == corrupt + b"\n" + torn + b"\n"


@only_sqlite
async def test_an_unreadable_segment_does_not_block_the_next(start, db, folder):
    (folder / "1-dead.00000000.jsonl").mkdir(parents=True)
    leave_orphan(folder, encode([record(1)]))
    await start()
    assert await stored(db) == 1


async def test_a_record_that_the_store_refuses_does_not_block_the_rest(start, db, folder):
    async with db.transaction() as session:
        await session.execute(
            "ALTER TABLE usage_records ADD COLUMN guard INTEGER CHECK (model <> 'refused')"
        )
    ledger = await start()
    for number in range(20):
        ledger.add(record(number, model={7: "refused", 13: "\udcff"}.get(number, "small")))
    await ledger.flush()
    assert ledger.stats() == LedgerStats(0, 18, 2, 0)
    assert await share_total(db) == 18
    (kept,) = folder.glob("*.rejected")
    assert b'"refused"' in kept.read_bytes()


@only_sqlite
async def test_a_full_disk_loses_nothing_while_the_store_works(start, db, full_disk, caplog):
    ledger = await start(queue_size=5, fail_closed=False)
    for total in (100, 200):
        add(ledger, range(total - 100, total))
        await eventually(lambda total=total: ledger.stats() == LedgerStats(0, total, 0, 0))
    assert await stored(db) == 200
    assert caplog.text.count("not reaching the journal") == 1


@only_sqlite
@pytest.mark.parametrize(("fail_closed", "kept"), [(True, 8), (False, 5)])
async def test_with_no_disk_and_no_store_the_queue_is_bounded(
    start, db, full_disk, fail_closed, kept
):
    ledger = await start(queue_size=5, fail_closed=fail_closed)
    await break_store(db)
    add(ledger, range(4))
    with pytest.raises(StoreError):
        await ledger.flush()
    add(ledger, range(4, 8))
    assert ledger.accepting is not fail_closed
    assert ledger.stats() == LedgerStats(kept, 0, 0, 8 - kept)

    full_disk.undo()
    await eventually(lambda: ledger.accepting)
    await mend_store(db)
    await ledger.flush()
    assert ledger.stats() == LedgerStats(0, kept, 0, 8 - kept)


@pytest.mark.parametrize("cause", ["disk_read_only", "disk_hung", "disk_error", "journal_full"])
async def test_requests_are_refused_while_neither_journal_nor_store_takes_records(
    start, db, monkeypatch, cause
):
    ledger, mended = await start(), threading.Event()

    def fail(file, data):
        if cause == "disk_hung":
            mended.wait()
        raise OSError(errno.EROFS if cause == "disk_read_only" else errno.EIO, "refused")

    try:
        if cause == "journal_full":
            monkeypatch.setattr(journal, "MAX_JOURNAL_BYTES", 0)
        else:
            monkeypatch.setattr(journal, "_write_durably", fail)
        add(ledger, range(3))
        await eventually(lambda: ledger.stats().written == 3)
        await break_store(db)
        add(ledger, range(3, 6))
        await eventually(lambda: ledger.fault() == cause and not ledger.accepting)
    finally:
        monkeypatch.undo()
        mended.set()
    await mend_store(db)
    await eventually(lambda: ledger.accepting)
    await ledger.flush()
    assert await stored(db) == 6


@only_sqlite
async def test_requests_are_refused_while_journal_and_store_both_hang(start, db, monkeypatch):
    monkeypatch.setattr(ledger_module, "MAX_WAIT", 0.1)
    ledger, mended, write = await start(), threading.Event(), journal._write_durably
    monkeypatch.setattr(journal, "_write_durably", lambda *args: (mended.wait(), write(*args)))
    try:
        async with db.transaction():
            add(ledger, range(3))
            await eventually(lambda: ledger.fault() == "disk_hung")
    finally:
        mended.set()
    await ledger.flush()
    assert (await stored(db), ledger.accepting) == (3, True)


@only_sqlite
async def test_a_flush_includes_orphans_that_the_store_did_not_take_at_start(start, db, folder):
    leave_orphan(folder, encode([record(1)]))
    await break_store(db)
    ledger = await start()
    await mend_store(db)
    await ledger.flush()
    assert await stored(db) == 1


@only_sqlite
async def test_a_flush_that_runs_out_of_time_loses_nothing(start, db, monkeypatch):
    monkeypatch.setattr(ledger_module, "FLUSH_TIMEOUT", 0.1)
    ledger = await start()
    add(ledger, range(10))
    async with db.transaction():
        with pytest.raises(StoreError, match="still being stored"):
            await ledger.flush()
    await eventually(lambda: ledger.stats() == LedgerStats(0, 10, 0, 0))


@only_sqlite
async def test_close_stores_what_it_has_and_counts_what_comes_later(start, db):
    ledger = await start()
    add(ledger, range(3))
    await ledger.close()
    add(ledger, [3])
    assert (await stored(db), ledger.stats()) == (3, LedgerStats(0, 3, 0, 1))
