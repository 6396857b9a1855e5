"""Lists and reads an export's objects, with all versions: a lock keeps a version, not a key."""

import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import NamedTuple, TypeVar

from fairgate.infra.objects.bucket import Bucket, TooLarge, Version
from fairgate.records.audit import formats
from fairgate.records.audit.formats import Checkpoint, Entry, decode_checkpoint
from fairgate.records.audit.verify.verdict import Tampered, Unchecked

MAX_VERSIONS = 1000

T = TypeVar("T")


class Stored(NamedTuple):
    """A segment, or a checkpoint, which sorts after the segment that ends with its entry."""

    first: int
    is_checkpoint: bool
    last: int
    versions: list[Version]

    @property
    def name(self) -> str:
        return self.versions[0].key


async def listed(
    bucket: Bucket, prefix: str, after: int, strays: list[str]
) -> AsyncGenerator[Stored, None]:
    """Yields the checkpoints or segments from `after` on. `strays` gets the first other name."""
    is_checkpoint = prefix == formats.CHECKPOINTS
    pattern = formats.CHECKPOINT_NAME if is_checkpoint else formats.SEGMENT_NAME
    held: Stored | None = None
    start = f"{prefix}{after:020}" if after else ""
    async with aclosing(bucket.versions(prefix, after=start)) as versions:
        async for version in versions:
            if held and held.name == version.key:
                if len(held.versions) == MAX_VERSIONS:
                    raise Unchecked(f"{held.name} has more than {MAX_VERSIONS} versions.")
                held.versions.append(version)
            elif match := re.fullmatch(pattern, version.key):
                if held:
                    yield held
                held = Stored(int(match[1]), is_checkpoint, int(match.groups()[-1]), [version])
            elif not strays and not version.key.endswith("/"):
                strays.append(version.key.encode(errors="backslashreplace").decode())
    if held:
        yield held


async def read_checkpoint(bucket: Bucket, stored: Stored) -> Checkpoint:
    checkpoint = await _read(bucket, stored, formats.MAX_CHECKPOINT_BYTES, decode_checkpoint)
    if checkpoint.seq != stored.first:
        raise _malformed(stored, f"it is checkpoint {checkpoint.seq}")
    return checkpoint


async def read_segment(bucket: Bucket, stored: Stored) -> list[Entry]:
    return await _read(bucket, stored, formats.MAX_PACKED_BYTES, formats.unpack)


async def newest_checkpoint(bucket: Bucket) -> Checkpoint | None:
    newest = None
    async for stored in listed(bucket, formats.CHECKPOINTS, 0, []):
        newest = stored
    return None if newest is None else await read_checkpoint(bucket, newest)


async def _read(bucket: Bucket, stored: Stored, max_bytes: int, decode: Callable[[bytes], T]) -> T:
    """Decodes an object's oldest version, and raises `Tampered` if a later one differs.

    Equal versions are no fault: two replicas can write an object at once.
    """
    if any(version.deleted for version in stored.versions):
        message = f"{stored.name} has been hidden by a delete marker."
        raise Tampered("delete_marker", stored.first, message)
    *later, oldest = stored.versions
    try:
        original = decode(await bucket.read(oldest, max_bytes))
    except (ValueError, TooLarge) as error:
        raise _malformed(stored, str(error)) from None
    for version in later:
        try:
            is_same = decode(await bucket.read(version, max_bytes)) == original
        except (ValueError, TooLarge):
            is_same = False
        if not is_same:
            message = f"{stored.name} was overwritten on {version.modified:%Y-%m-%d at %H:%M} UTC."
            raise Tampered("object_overwritten", stored.first, message)
    return original


def _malformed(stored: Stored, why: str) -> Tampered:
    return Tampered("malformed", stored.first, f"{stored.name} is malformed: {why[:200]}.")
