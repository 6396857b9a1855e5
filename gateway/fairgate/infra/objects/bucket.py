"""What S3 and a folder have in common. Keys are relative to the prefix that was opened."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from typing import NamedTuple, Protocol


class BucketError(Exception):
    """`lasting` says that it was refused, so that trying again will hardly help."""

    def __init__(self, message: str, *, lasting: bool = False) -> None:
        super().__init__(message)
        self.lasting = lasting


class TooLarge(BucketError):
    def __init__(self, key: str, max_bytes: int) -> None:
        super().__init__(f"{key} is larger than {max_bytes} bytes", lasting=True)


class Version(NamedTuple):
    key: str
    version_id: str  # "null" where there are no versions
    deleted: bool  # a delete marker, which has no bytes
    size: int
    modified: datetime


class Lock(NamedTuple):
    mode: str
    until: datetime


class Bucket(Protocol):
    """Every failure is a `BucketError`."""

    def versions(self, prefix: str, *, after: str = "") -> AsyncGenerator[Version, None]:
        """In key order, and the versions of one key newest first. Only keys past `after`."""

    async def read(self, version: Version, max_bytes: int) -> bytes: ...

    async def retained_until(self, version: Version) -> datetime | None:
        """When its Object Lock ends, or None if it has none."""

    async def can_lock(self) -> bool: ...

    async def create(self, key: str, body: bytes, lock: Lock | None = None) -> bool:
        """All or nothing, and durable. False if the key shows an object, which then stays."""

    async def retain(self, version: Version, lock: Lock) -> None: ...


async def first_version(bucket: Bucket, key: str) -> Version | None:
    """What was first written under the key. Even a locked object can be overwritten or hidden."""
    first = None
    async with aclosing(bucket.versions(key)) as versions:
        async for version in versions:
            if version.key != key:
                break
            if not version.deleted:
                first = version
    return first
