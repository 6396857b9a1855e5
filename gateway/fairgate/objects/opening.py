"""From an `export` block, or from what a person typed, to an open bucket."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

from fairgate.config.extras import missing_extra
from fairgate.config.schema.exports import Export
from fairgate.config.secrets import SecretError, read_secret
from fairgate.objects.bucket import Bucket, BucketError
from fairgate.objects.folder import Folder

READER_ATTEMPTS = 3


async def read_keys(export: Export) -> tuple[str, str] | None:
    keys = []
    for name in ("access_key_file", "secret_key_file"):
        if (ref := getattr(export, name)) is None:
            return None
        try:
            keys.append(await asyncio.to_thread(read_secret, ref))
        except SecretError as error:
            raise BucketError(f'export "{export.name}": {name}: {error}', lasting=True) from None
        if not (keys[-1].isascii() and keys[-1].isprintable()):
            message = f'export "{export.name}": {name}: the key must be one line of printable ASCII'
            raise BucketError(message, lasting=True)
    return keys[0], keys[1]


@asynccontextmanager
async def open_bucket(export: Export, *, attempts: int = READER_ATTEMPTS) -> AsyncIterator[Bucket]:
    """Reads the block's secrets, but does not need the bucket to be up."""
    if export.path is not None:
        yield Folder(export.path / export.prefix)
        return
    async with _open_s3(
        export.bucket or "",
        export.prefix,
        endpoint=export.endpoint,
        region=export.region,
        path_style=export.path_style,
        keys=await read_keys(export),
        ca_file=export.ca_file,
        attempts=attempts,
    ) as bucket:
        yield bucket


@asynccontextmanager
async def open_location(
    text: str,
    *,
    endpoint: str | None = None,
    region: str | None = None,
    access_key: str | None = None,
    secret_key: str | None = None,
    ca_file: Path | None = None,
) -> AsyncIterator[Bucket]:
    """`s3://bucket/prefix`, or a folder that exists."""
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        if not await asyncio.to_thread(os.path.isdir, text):
            raise BucketError(f"{text} is not a folder", lasting=True)
        yield Folder(Path(text))
        return
    name, _, prefix = rest.partition("/")
    if scheme.lower() != "s3" or not name:
        raise BucketError("expected s3://bucket/prefix or a folder", lasting=True)
    if bool(access_key) != bool(secret_key):
        raise BucketError("an access key and a secret key go together", lasting=True)
    async with _open_s3(
        name,
        prefix,
        endpoint=endpoint,
        region=region or "us-east-1",
        path_style=endpoint is not None,
        keys=(access_key, secret_key) if access_key and secret_key else None,
        ca_file=ca_file,
        attempts=READER_ATTEMPTS,
    ) as bucket:
        yield bucket


def _open_s3(name: str, prefix: str, **options: Any) -> AbstractAsyncContextManager[Bucket]:
    if advice := missing_extra("exporter"):
        raise BucketError(advice, lasting=True)
    from fairgate.objects.s3 import open_s3  # takes a second, and folders do without it

    prefix = prefix.strip("/")
    return open_s3(name, prefix and f"{prefix}/", **options)
