"""Buckets: a real MinIO, and folders."""

import base64
import hashlib
import os
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from fairgate.infra.objects import BucketError, Lock, first_version, open_location, opening, s3
from tests.support.receivers import private_tls
from tests.support.scripted import ScriptedUpstream, http_answer, send


async def listed(bucket, prefix="", **options):
    return [version async for version in bucket.versions(prefix, **options)]


def for_an_hour():
    return Lock("COMPLIANCE", datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1))


@pytest.fixture(params=["s3", "folder"])
async def bucket(request, tmp_path):
    text, access = str(tmp_path), {}
    if request.param == "s3":
        minio = request.getfixturevalue("minio")
        text, access = f"s3://{minio.new_bucket(lock=False)}/some/prefix", minio.access()
    async with open_location(text, **access) as opened:
        yield opened


async def test_objects_are_listed_in_key_order_and_never_overwritten(bucket):
    keys = ["a-b", "a/b/c", "a/c+d", "a0", "b"]
    for key in reversed(keys):
        assert await bucket.create(key, key.encode())
    assert not await bucket.create("b", b"other")
    versions = await listed(bucket)
    assert [(v.key, v.size, v.deleted) for v in versions] == [(k, len(k), False) for k in keys]
    assert [await bucket.read(v, 5) for v in versions] == [key.encode() for key in keys]
    assert [v.key for v in await listed(bucket, "a/")] == keys[1:3]
    assert [v.key for v in await listed(bucket, "a", after="a/b/c")] == keys[2:4]
    assert await listed(bucket, "nothing/here") == []
    assert await first_version(bucket, "a") is None
    with pytest.raises(BucketError, match="larger than 4 bytes"):
        await bucket.read(versions[1], 4)


async def test_a_lock_is_refused_where_there_is_none(bucket):
    assert not await bucket.can_lock()
    with pytest.raises(BucketError) as refusal:
        await bucket.create("locked", b"x", for_an_hour())
    assert refusal.value.lasting
    await bucket.create("plain", b"")
    [version] = await listed(bucket)
    assert await bucket.retained_until(version) is None


async def test_overwrites_and_delete_markers_are_seen_across_pages(minio, monkeypatch):
    monkeypatch.setattr(s3, "PAGE", 2)
    name, lock = minio.new_bucket(), for_an_hour()
    minio.s3.put_object(Bucket=name, Key="p2/outside", Body=b"")
    async with open_location(f"s3://{name}/p", **minio.access()) as bucket:
        assert await bucket.can_lock()
        for key in "abc":
            await bucket.create(key, b"first", lock)
        minio.s3.put_object(Bucket=name, Key="p/b", Body=b"second")
        minio.s3.delete_object(Bucket=name, Key="p/b")
        minio.s3.put_object(Bucket=name, Key="p/b", Body=b"the third")
        versions = await listed(bucket)
        seen = [(v.key, None if v.deleted else v.size) for v in versions]
        assert seen == [("a", 5), ("b", 9), ("b", None), ("b", 6), ("b", 5), ("c", 5)]
        assert [v.key for v in await listed(bucket, after="b")] == ["c"]
        first = await first_version(bucket, "b")
        assert await bucket.read(first, 100) == b"first"
        assert await bucket.retained_until(first) == lock.until
        assert await bucket.retained_until(versions[1]) is None


async def test_the_environment_has_no_say(minio, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("not a configuration")
    name = minio.new_bucket()
    for variable, value in {
        "AWS_PROFILE": "missing",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "config"),
        "AWS_DEFAULTS_MODE": "no such mode",
        "AWS_CA_BUNDLE": str(tmp_path / "missing"),
        "AWS_ACCESS_KEY_ID": minio.access_key,
        "AWS_SECRET_ACCESS_KEY": minio.secret_key,
        "AWS_SESSION_TOKEN": "not of these keys",
        "http_proxy": f"{minio.endpoint}/",  # as a proxy, it would refuse the signature
        "no_proxy": "",
    }.items():
        monkeypatch.setenv(variable, value)
    async with open_location(f"s3://{name}", **minio.access()) as bucket:
        assert await bucket.create("key", b"x")
    async with open_location(f"s3://{name}", endpoint=minio.endpoint) as bucket:
        with pytest.raises(BucketError, match="AccessDenied"):
            await listed(bucket)


async def test_temporary_keys_work_only_with_their_session_token(minio):
    name, access = minio.new_bucket(), minio.temporary_access()
    minio.s3.put_object(Bucket=name, Key="key", Body=b"x")
    async with open_location(f"s3://{name}", **access) as bucket:
        assert [await bucket.read(version, 1) for version in await listed(bucket)] == [b"x"]
    async with open_location(f"s3://{name}", **access | {"session_token": None}) as bucket:
        with pytest.raises(BucketError, match="InvalidTokenId"):
            await listed(bucket)


async def test_failures_say_what_is_wrong(minio, tmp_path):
    name = minio.new_bucket()
    for text, access, expected in [
        ("s3://no-such-bucket", {}, "NoSuchBucket"),
        (f"s3://{name}", {"secret_key": "wrong"}, "SignatureDoesNotMatch"),
        (f"s3://{name}", {"secret_key": None}, "go together"),
        (
            f"s3://{name}",
            {"access_key": None, "secret_key": None, "session_token": "t"},
            "needs its",
        ),
        (f"s3://{name}", {"session_token": "a\nb"}, "session token must be one line"),
        (f"s3://{name}", {"access_key": "a\r"}, "access key must be one line"),
        (f"s3://{name}", {"endpoint": "no url"}, "Invalid endpoint"),
        ("s3://", {}, "expected s3://bucket/prefix"),
        (f"gs://{name}", {}, "expected s3://bucket/prefix"),
        (str(tmp_path / "missing"), {}, "is not a folder"),
    ]:
        with pytest.raises(BucketError, match=expected):
            async with open_location(text, **minio.access() | access) as bucket:
                await listed(bucket)


async def test_an_upload_needs_a_trusted_server_and_carries_its_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "READER_ATTEMPTS", 1)
    tls, ca_file = private_tls(tmp_path)
    with closing(ScriptedUpstream(tls)) as server:
        server.always(send(http_answer(200, b"")))

        async def upload(ca_file):
            access = {"access_key": "a", "secret_key": "s", "endpoint": server.url}
            async with open_location("s3://name", ca_file=ca_file, **access) as bucket:
                return await bucket.create("key", b"")

        with pytest.raises(BucketError, match="certificate verify failed"):
            await upload(None)
        with pytest.raises(BucketError, match="cannot be read"):
            await upload(tmp_path / "missing")
        assert await upload(ca_file)
    [request] = server.seen
    assert base64.b64decode(request.headers["content-md5"]) == hashlib.md5(b"").digest()
    assert request.headers["if-none-match"] == "*"


@pytest.mark.parametrize("key", ["../x", "a/../../x", "{outside}/x", "link/x", "a//b", "", "a\0"])
async def test_no_key_leaves_a_folder(tmp_path, key):
    root, outside = tmp_path / "root", tmp_path / "outside"
    root.mkdir()
    outside.mkdir()
    (outside / "secret").write_text("x")
    (root / "link").symlink_to(outside)
    os.mkfifo(root / "pipe")
    async with open_location(str(root)) as bucket:
        with pytest.raises(BucketError, match="leads out of"):
            await bucket.create(key.format(outside=outside), b"x")
        assert await listed(bucket) == []
    assert not list(tmp_path.rglob("x"))
