"""Checks an export by itself, with no gateway, database or configuration."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from datetime import UTC, datetime

from fairgate.infra.objects.bucket import Bucket, BucketError
from fairgate.records.audit.formats import CHECKPOINTS, SEGMENTS, Checkpoint, Entry
from fairgate.records.audit.verify.objects import Stored, listed, read_checkpoint, read_segment
from fairgate.records.audit.verify.verdict import Progress, Report, Tampered, Unchecked, span
from fairgate.records.audit.verify.walk import Walk

READ_AHEAD = 8

_Content = Checkpoint | list[Entry]


async def verify_export(
    bucket: Bucket, keys: Collection[str], start: int = 0, progress: Progress = lambda *_: None
) -> Report:
    """Checks the export from its first entry, or from the checkpoint `start`.

    Raises `BucketError` and `Unchecked`.
    """
    walk, newest, strays = Walk(keys), None, list[str]()
    try:
        async with aclosing(_read_ahead(bucket, _in_order(bucket, start, strays))) as objects:
            async for stored, reading in objects:
                if walk.last < start:
                    walk.start_after(await _starting_point(stored, reading, start))
                else:
                    await _step(walk, stored, reading)
                newest = stored if stored.is_checkpoint else newest
                progress(walk.last, None)
        walk.trust.finish()
    except Tampered as failure:
        return walk.report(failure)
    if newest is None:
        raise Unchecked(f"There is no checkpoint under {CHECKPOINTS} there. Is the prefix right?")
    report = walk.report(None)
    report.anchored, report.anchor_seq = True, newest.first
    report.notes.append(await _lock_note(bucket, newest))
    report.notes += (f"Objects with other names were ignored, such as {name}." for name in strays)
    if start:
        report.notes.append(f"As asked, nothing up to entry {start} was checked.")
    return report


async def _starting_point(
    stored: Stored, reading: "asyncio.Task[_Content]", seq: int
) -> Checkpoint:
    if stored.first == seq and isinstance(checkpoint := await reading, Checkpoint):
        return checkpoint
    raise Unchecked(f"There is no checkpoint {seq} to start from.")


async def _step(walk: Walk, stored: Stored, reading: "asyncio.Task[_Content]") -> None:
    if (needed := stored.first - (not stored.is_checkpoint)) > walk.last:
        message = f"No segment holds {span(walk.last + 1, needed)}."
        if not walk.last:
            message += (
                " If the export is known to start later, name its first checkpoint in --from."
            )
        raise Tampered("segment_missing", walk.last + 1, message)
    content = await reading
    if isinstance(content, Checkpoint):
        return walk.checkpoint(content)
    if stored.first <= walk.last:
        message = f"{stored.name} gives a second account of entry {stored.first}."
        raise Tampered("history_rewritten", stored.first, message)
    walk.entries(content)
    if walk.last < stored.last:
        message = f"{stored.name} lacks {span(walk.last + 1, stored.last)}."
        raise Tampered("entries_missing", walk.last + 1, message)


async def _in_order(bucket: Bucket, start: int, strays: list[str]) -> AsyncGenerator[Stored, None]:
    """Yields each checkpoint after the segments that it covers."""
    # Listings are no snapshots. Segments are listed last, as each is written before its checkpoint.
    newest = 0
    async for stored in listed(bucket, CHECKPOINTS, start, strays):
        newest = stored.first
    async with (
        aclosing(listed(bucket, CHECKPOINTS, start, strays)) as checkpoints,
        aclosing(listed(bucket, SEGMENTS, start and start + 1, strays)) as segments,
    ):
        segment = await anext(segments, None)
        async for checkpoint in checkpoints:
            if checkpoint.first > newest:
                return
            while segment and segment.first <= checkpoint.first:
                yield segment
                segment = await anext(segments, None)
            yield checkpoint
        while segment:
            yield segment
            segment = await anext(segments, None)


async def _read_ahead(
    bucket: Bucket, objects: AsyncGenerator[Stored, None]
) -> AsyncGenerator[tuple[Stored, "asyncio.Task[_Content]"], None]:
    """Yields each object with the task that reads it, keeping `READ_AHEAD` reads under way."""
    queue: deque[tuple[Stored, asyncio.Task[_Content]]] = deque()

    async def read(stored: Stored) -> _Content:
        return await (read_checkpoint if stored.is_checkpoint else read_segment)(bucket, stored)

    try:
        async with aclosing(objects):
            async for stored in objects:
                queue.append((stored, asyncio.create_task(read(stored))))
                if len(queue) == READ_AHEAD:
                    yield queue[0]
                    queue.popleft()
        while queue:
            yield queue[0]
            queue.popleft()
    finally:
        for _, task in queue:
            task.cancel()
        await asyncio.gather(*(task for _, task in queue), return_exceptions=True)


async def _lock_note(bucket: Bucket, newest: Stored) -> str:
    try:
        until = await bucket.retained_until(newest.versions[-1])
    except BucketError as error:
        return f"The lock on the newest checkpoint could not be read: {error}."
    if until and until > datetime.now(UTC):
        return f"The newest checkpoint is under Object Lock until {until:%Y-%m-%d %H:%M} UTC."
    return "The newest checkpoint is not locked, so the export's owner could have cut its tail."
