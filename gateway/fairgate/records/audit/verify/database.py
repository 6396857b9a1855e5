"""Checks the log in the database, and that it holds what an anchor says it must."""

from bisect import bisect_right
from collections.abc import Collection
from contextlib import aclosing

from fairgate.infra.objects.bucket import Bucket
from fairgate.infra.store import Database
from fairgate.records.audit import rows
from fairgate.records.audit.formats import MAX_ENTRIES, SEGMENTS, Checkpoint
from fairgate.records.audit.verify.objects import listed, read_segment
from fairgate.records.audit.verify.verdict import (
    Problem,
    Progress,
    Report,
    Tampered,
    Unchecked,
    span,
)
from fairgate.records.audit.verify.walk import Walk, missing

ATTEMPTS = 3

_NO_ANCHOR = "No anchor was checked, so a cut tail, a restored backup or a new log would pass too."
_ANOTHER = "not the anchored one: it was rewritten, or went on from a backup or an empty database."
_UNSIGNED = "The log has no checkpoint: it was never signed, or its signatures have been removed."


async def verify_database(
    db: Database,
    keys: Collection[str],
    anchor: Checkpoint | None = None,
    progress: Progress = lambda *_: None,
    *,
    kept: bool = False,
) -> Report:
    """Checks the whole log. Raises `StoreError` and `Unchecked`.

    Read `anchor` before the call, since the log may grow meanwhile. `kept` says that the anchor is
    somebody's old copy, which pruning may have overtaken.
    """
    for _ in range(ATTEMPTS):
        walk, failure, before = Walk(keys), None, await rows.extent(db)
        try:
            await _walk_log(db, walk, progress)
            if anchor is not None:
                await _compare_with_anchor(db, walk, anchor, kept)
        except rows.MalformedCheckpoint as error:
            failure = Tampered("malformed", walk.signed_through + 1, f"{error}.".capitalize())
        except Tampered as error:
            failure = error
        if failure and before and (now := await rows.extent(db)) and now[0] > before[0]:
            continue  # pruned from under the check
        report = walk.report(failure)
        if report.ok and keys and not report.signed:
            raise Unchecked(_UNSIGNED)
        if anchor is not None:
            report.anchored, report.anchor_seq = report.ok, anchor.seq
        elif report.ok:
            report.notes.append(_NO_ANCHOR)
        return report
    raise Unchecked("The log is being pruned. Try again when that is over.")


async def first_difference(db: Database, bucket: Bucket, first: int, last: int) -> Problem | None:
    """Finds the first of these entries that differs between the database and the export.

    Raises `Tampered`, `Unchecked` and `BucketError` for a bad segment.
    """
    query = "SELECT seq, hash FROM audit_entries WHERE seq >= $1 AND seq <= $2"
    async with aclosing(listed(bucket, SEGMENTS, 0, [])) as segments:
        async for stored in segments:
            if stored.first > last:
                break
            if stored.last < first:
                continue
            ends = (stored.first, min(stored.last, last, stored.first + MAX_ENTRIES - 1))
            ours = {row[0]: row[1] for row in await db.scan(query, *ends)}
            for entry in await read_segment(bucket, stored):
                if ours.get(entry.seq, entry.hash) != entry.hash:
                    message = f"From entry {entry.seq} on, the log is {_ANOTHER}"
                    return Problem("anchor_mismatch", entry.seq, message)
    return None


async def _walk_log(db: Database, walk: Walk, progress: Progress) -> None:
    # In this order, no checkpoint is newer than the last entry.
    ((newest,),) = await db.fetch("SELECT COALESCE(MAX(seq), 0) FROM audit_checkpoints")
    if not isinstance(newest, int):  # SQLite takes anything in any column
        raise rows.MalformedCheckpoint(newest)
    first, last = await rows.extent(db) or (1, 0)
    if newest and not last:
        raise Tampered("log_emptied", 1, "The database has checkpoints, but no entries.")
    checkpoints = rows.checkpoints(db, rows.BEFORE_ALL, newest)
    due = await anext(checkpoints, None)
    while due and due.seq < first:
        if due.seq == first - 1:
            walk.start_after(due)
        else:
            walk.trust.check(due)
        due = await anext(checkpoints, None)
    async for page in rows.entry_pages(db, first, last):
        while due and page and due.seq <= page[-1].seq:
            covered = bisect_right(page, due.seq, key=lambda entry: entry.seq)
            walk.entries(page, covered)
            walk.checkpoint(due)
            page, due = page[covered:], await anext(checkpoints, None)
        walk.entries(page)
        progress(walk.last, last)
    if due:
        walk.trust.check(due)
        raise _cut_short(walk, newest, "its own checkpoints go")
    walk.trust.finish()
    if walk.pruned_through < first - 1:
        raise missing(walk.pruned_through + 1, first - 1)


async def _compare_with_anchor(db: Database, walk: Walk, anchor: Checkpoint, kept: bool) -> None:
    seq = anchor.seq
    if not anchor.is_genuine:
        raise Tampered("bad_signature", seq, f"The signature of the anchor {seq} is wrong.")
    if not walk.last:
        raise Tampered("log_emptied", 1, f"The log is empty, but the anchor covers {span(1, seq)}.")
    if walk.last < seq:
        raise _cut_short(walk, seq, "the anchor goes")
    # A handover outlasts pruning, and then says nothing about the entries that remain.
    if seq >= walk.start and await rows.checkpoint_at_or_before(db, seq) == anchor:
        return
    hashes = await db.fetch("SELECT hash FROM audit_entries WHERE seq = $1", seq)
    if not hashes and not kept:
        message = f"The log has been pruned past the anchor {seq}, which a gateway never does."
        raise Tampered("anchor_mismatch", seq, message)
    if not hashes:
        raise Unchecked(f"The anchor {seq} lies in the part that has been pruned. Use a newer one.")
    if hashes[0][0] == anchor.hash:
        message = f"The database lacks checkpoint {seq} as it is in the anchor."
        raise Tampered("checkpoint_missing", anchor.previous + 1, message)
    raise Tampered("anchor_mismatch", seq, f"The log up to entry {seq} is {_ANOTHER}")


def _cut_short(walk: Walk, seq: int, witness: str) -> Tampered:
    message = (
        f"The log ends at entry {walk.last}, but {witness} up to {seq}:"
        " its tail was cut, or an older backup was restored."
    )
    return Tampered("log_cut_short", walk.last + 1, message)
