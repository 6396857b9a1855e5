"""The chain in both databases: writers, triggers, keys and pruning."""

import asyncio
import gzip
from time import time
from types import SimpleNamespace

import pytest
from msgspec import structs

from fairgate.infra.config.signing_keys import SigningKey
from fairgate.infra.store import DataRejected, StoreError, open_database
from fairgate.records.audit import anchor as anchor_module
from fairgate.records.audit import formats, rows, upkeep
from fairgate.records.audit import log as audit_log
from fairgate.records.audit.anchor import Anchor, AnchorMismatch
from fairgate.records.audit.changes import change
from fairgate.records.audit.events import Event
from fairgate.records.audit.formats import checkpoint_name, segment_name, sign
from fairgate.records.audit.log import AuditLog
from fairgate.records.audit.rows import list_entries
from fairgate.records.audit.upkeep import RetiredKey, sign_head
from fairgate.records.audit.verify.database import verify_database
from fairgate.records.audit.verify.verdict import Tampered, Unchecked
from fairgate.tenancy.orgs import create_org
from fairgate.wire.admin.reports import AuditQuery

OLD, NEW = SigningKey(b"o" * 32), SigningKey(b"n" * 32)
DAY = 86_400
RETENTION = {"tool": DAY, "system": DAY}


def event(kind="tool", **fields):
    return Event(**{"kind": kind, "action": "x", "actor": "key_1"} | fields)


async def write(db, count, key=OLD, previous=None, **fields):
    log = AuditLog(db)
    await asyncio.gather(*(log.append(event(**fields)) for _ in range(count)))
    async with db.transaction() as session:
        await sign_head(session, key, previous)


async def run(db, *statements):
    async with db.transaction() as session:
        for statement in statements:
            await session.script(statement)


async def reasons(db, *keys):
    report = await verify_database(db, [key.public for key in keys])
    return [problem.reason for problem in report.problems]


async def test_several_writers_make_one_chain(db, store_settings, tmp_path):
    other = await open_database(store_settings, tmp_path / "state")

    async def change_something(database):
        async with change(database, actor="a", action="x", target="") as made:
            made.after = 1

    await asyncio.gather(
        *(write(each, 300, address="::1") for each in (db, other, db, other)),
        *(change_something(each) for each in (db, other) * 5),
    )
    await other.close()
    report = await verify_database(db, [OLD.public])
    assert (report.ok, report.entries, report.signed) == (True, 1210, True)


@pytest.mark.parametrize("table", ["audit_entries", "audit_checkpoints"])
async def test_rows_can_be_neither_changed_nor_deleted(db, store_settings, table):
    await write(db, 2)
    replace = f"REPLACE INTO {table} SELECT * FROM {table}"
    special = replace if store_settings.kind == "sqlite" else f"TRUNCATE {table}"
    for statement in (f"UPDATE {table} SET hash = ''", f"DELETE FROM {table}", special):
        with pytest.raises(DataRejected, match="append-only"):
            await run(db, statement)


async def test_no_value_can_spoil_the_commit_that_it_shares(db):
    log = AuditLog(db)
    odd = [event(target="a\0b\ud800é" * 999), event(detail="\ud800"), event(detail="x" * 300_000)]
    await asyncio.gather(*map(log.append, [*odd, event(detail={"nul": "\0"})]))
    listed = await list_entries(db, AuditQuery(), None)
    assert (len(listed[0].target), listed[3].detail) == (1024, {"nul": "\0"})
    assert [entry.detail["omitted"] for entry in listed[1:3]] == ["not valid Unicode", "too large"]
    assert await reasons(db) == []


async def test_a_damaged_entry_is_listed_with_the_rest(db):
    await write(db, 1)
    damaged = (2, 2**62, "admin", *[""] * 8, 0, "{", "")
    await run(db, f"INSERT INTO audit_entries VALUES {damaged}")
    assert [entry.detail for entry in await list_entries(db, AuditQuery(), None)] == [None, "{"]


async def test_appends_fail_and_notes_wait_while_the_log_cannot_be_written(db, monkeypatch):
    monkeypatch.setattr(audit_log, "MAX_WAITING", 3)
    log = AuditLog(db)
    await run(db, "ALTER TABLE audit_entries RENAME TO away")
    for number in range(5):
        log.note(event(status=number))
    with pytest.raises(StoreError):
        await log.append(event(status=9))
    with pytest.raises(StoreError):
        await create_org(db, "master", "a")
    assert (await db.fetch("SELECT name FROM orgs"), log.dropped, log.failures) == ([], 2, 1)
    await run(db, "ALTER TABLE away RENAME TO audit_entries")
    await log.append(event(status=7))
    assert [entry.status for entry in await list_entries(db, AuditQuery(), None)] == [0, 1, 2, 7]


async def test_erasing_one_persons_addresses_leaves_the_chain_and_the_others(db):
    for actor in ("usr_1", "usr_2", "usr_1"):
        await write(db, 1, actor=actor, address="192.0.2.7")
    assert "192.0.2.7" not in repr(await db.fetch("SELECT * FROM audit_entries"))
    await run(db, "DELETE FROM audit_addresses WHERE actor = 'usr_1'")
    listed = await list_entries(db, AuditQuery(), None)
    assert [entry.address for entry in listed] == [None, "192.0.2.7", None]
    assert await reasons(db, OLD) == []


async def test_a_retired_key_neither_signs_nor_passes(db):
    await write(db, 1)
    await write(db, 1, NEW, OLD)
    with pytest.raises(RetiredKey):
        await write(db, 1, OLD, NEW)
    ((seq, head),) = await db.fetch("SELECT seq, hash FROM audit_entries ORDER BY seq DESC LIMIT 1")
    stolen = structs.astuple(sign(OLD, seq, head, seq - 1, 0))
    await run(db, f"INSERT INTO audit_checkpoints VALUES {stolen}")
    for keys in ([OLD], [NEW], [OLD, NEW]):
        assert await reasons(db, *keys) == ["retired_key"]


async def test_pruning_stops_at_the_anchor_a_checkpoint_and_a_kind_that_is_kept(db, monkeypatch):
    async def first_after_pruning(now, anchored=None):
        await upkeep.prune(db, NEW, RETENTION, now, anchored)
        assert await reasons(db, OLD) == await reasons(db, NEW) == []
        return (await rows.extent(db))[0]

    monkeypatch.setattr(upkeep, "STEP", 2)
    await write(db, 3, address="192.0.2.1")
    anchor = await rows.checkpoint_at_or_before(db)
    await write(db, 3, NEW, OLD)  # and two entries about the keys
    await write(db, 3, NEW)
    await AuditLog(db).append(event())
    await write(db, 1, NEW, kind="admin", address="192.0.2.2")
    later = time() + DAY + 60
    assert await first_after_pruning(later - 3600) == 1
    assert await first_after_pruning(later, anchored=0) == 1
    assert await first_after_pruning(later, anchored=3) == 4
    assert await first_after_pruning(later) == 12
    assert await first_after_pruning(later) == 12
    prunes = await list_entries(db, AuditQuery(action="audit.pruned"), None)
    assert [(entry.detail["from"], entry.detail["through"]) for entry in prunes] == [
        (1, 3),
        (4, 11),
    ]
    assert await db.fetch("SELECT address FROM audit_addresses") == [("192.0.2.2",)]
    with pytest.raises(Unchecked):
        await verify_database(db, [OLD.public], anchor, kept=True)
    assert not (await verify_database(db, [OLD.public], anchor)).ok


async def test_a_log_that_does_not_verify_is_not_pruned(db):
    await write(db, 3)
    await run(
        db,
        "UPDATE audit_state SET pruned_through = 2",
        "DELETE FROM audit_entries WHERE seq = 2",
    )
    with pytest.raises(Tampered, match="lacks entry 2"):
        await upkeep.prune(db, OLD, RETENTION, time() + 2 * DAY, None)
    assert await rows.extent(db) == (1, 3)


async def test_pruning_during_a_check_is_not_taken_for_tampering(db, monkeypatch):
    async def pruned_meanwhile(*arguments):
        monkeypatch.undo()
        await upkeep.prune(db, OLD, RETENTION, time() + 2 * DAY, 3)
        async for page in rows.entry_pages(*arguments):
            yield page

    await write(db, 3)
    await write(db, 3)
    monkeypatch.setattr(rows, "entry_pages", pruned_meanwhile)
    report = await verify_database(db, [OLD.public])
    assert (report.ok, report.first) == (True, 4)


class Archive(dict):
    """An exporter and its destination. It loses each name in `lose` once."""

    def __init__(self, db, lose=()):
        self.anchor = Anchor(db, self, SimpleNamespace(name="archive"))
        self.handed, self._lose = [], set(lose)

    async def put(self, _, name, body):
        self.handed.append(name)
        if name not in self._lose:
            self.setdefault(name, body)
        self._lose.discard(name)

    async def read(self, _, name):
        return self.get(name)

    async def newest(self, _, prefix):
        return max((item for item in self.items() if item[0].startswith(prefix)), default=None)


async def test_an_object_that_is_lost_without_a_trace_is_overtaken_by_none(db, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ENTRIES", 2)
    monkeypatch.setattr(anchor_module, "POLL_PAUSES", [0])
    await write(db, 5)
    await write(db, 1)
    names = [segment_name(*ends) for ends in [(1, 2), (3, 4), (5, 5)]]
    names += [checkpoint_name(5), segment_name(6, 6), checkpoint_name(6)]
    archive = Archive(db, lose=names)
    for _ in range(10):
        await archive.anchor.advance()
    assert archive.handed == [name for name in names for _ in range(2)]
    assert (list(archive), await archive.anchor.waiting_since()) == (names, None)


async def test_a_segment_that_is_there_already_must_hold_the_same_entries(db):
    await write(db, 2)
    first, name = Archive(db), segment_name(1, 2)
    assert await first.anchor.advance()
    text = gzip.decompress(first[name])
    archive = Archive(db)
    for archive[name] in (b"", gzip.compress(text.replace(b"key_1", b"key_2"))):
        with pytest.raises(AnchorMismatch, match=name):
            await archive.anchor.advance()
    archive[name] = gzip.compress(text, 0)
    assert await archive.anchor.advance()
    assert archive.handed == [checkpoint_name(2)]


async def test_pruning_by_another_replica_leaves_no_half_segment_in_the_export(db, monkeypatch):
    async def pruned_meanwhile(*arguments):
        monkeypatch.setattr(rows, "entry_pages", pages)
        async for page in pages(*arguments):
            yield page
            await upkeep.prune(db, OLD, RETENTION, time() + 2 * DAY, 3)

    await write(db, 3)
    pages, archive = rows.entry_pages, Archive(db)
    monkeypatch.setattr(rows, "PAGE", 2)
    monkeypatch.setattr(rows, "entry_pages", pruned_meanwhile)
    while await archive.anchor.advance():
        pass
    assert [name for name in archive if "entries" in name] == [segment_name(4, 4)]
