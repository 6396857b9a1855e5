import os
import random
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairgate.infra.config.schema import SecretRef
from fairgate.infra.config.secrets import (
    MAX_SECRET_BYTES,
    SecretError,
    ensure_secret_file,
    read_secret,
    read_secret_bytes,
)


def stored(tmp_path, data):
    (tmp_path / "a.key").write_bytes(data)
    return SecretRef("file", str(tmp_path / "a.key"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("text", ["s3cret", "s3cret\n", "s3cret\r\n", "\n \ts3cret\u00a0 \n\n"])
def test_the_way_a_file_was_saved_does_not_matter(tmp_path, text, encoding):
    ref = stored(tmp_path, text.encode(encoding))
    assert (read_secret(ref), read_secret_bytes(ref)) == ("s3cret", b"s3cret")


@pytest.mark.parametrize("prefix", [b"", b"\n", b"\xff\xfe", b"\xef\xbb\xbf"])
def test_a_binary_key_keeps_every_byte(tmp_path, prefix):
    key = prefix + random.Random(1).randbytes(64) + b" \n"
    assert read_secret_bytes(stored(tmp_path, key)) == key


def test_a_binary_key_that_reads_as_utf_16_keeps_every_byte(tmp_path):
    key = ("k" + "\u4e2d" * 15).encode("utf-16-le")
    assert read_secret_bytes(stored(tmp_path, key)) == key


def test_a_secret_is_read_from_the_environment(monkeypatch):
    ref = SecretRef("env", "FAIRGATE_TEST_KEY")
    with pytest.raises(SecretError, match="FAIRGATE_TEST_KEY is not set"):
        read_secret(ref)
    monkeypatch.setenv(ref.target, " s3cret\n")
    assert (read_secret(ref), read_secret_bytes(ref)) == ("s3cret", b"s3cret")


@pytest.mark.parametrize("read", [read_secret, read_secret_bytes])
@pytest.mark.parametrize(("size", "expected"), [(0, "is empty"), (MAX_SECRET_BYTES + 1, "larger")])
def test_an_empty_or_oversize_secret_is_refused(tmp_path, read, size, expected):
    with pytest.raises(SecretError, match=expected):
        read(stored(tmp_path, b"x" * size))


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_only_regular_files_are_read(tmp_path, make):
    make(tmp_path / "a")
    with pytest.raises(SecretError, match="not a regular file"):
        read_secret(SecretRef("file", str(tmp_path / "a")))


def test_a_new_secret_is_private_and_then_kept(tmp_path):
    path = tmp_path / "a" / "b" / "master.key"
    assert ensure_secret_file(path) is True
    first = path.read_text()
    assert ensure_secret_file(path, lambda: "other") is False
    assert path.read_text() == first
    assert len(first.strip()) == 43
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, *path.parents[:2])]
    assert modes == [0o600, 0o700, 0o700]


def test_one_of_several_makers_wins(tmp_path):
    path = tmp_path / "state" / "master.key"
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(lambda n: ensure_secret_file(path, lambda: str(n)), range(8)))
    assert made.count(True) == 1
    assert path.read_text() == f"{made.index(True)}\n"
    assert list(path.parent.iterdir()) == [path]


def test_a_secret_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SecretError, match="cannot create"):
        ensure_secret_file(tmp_path / "file" / "master.key")


def test_the_light_modules_do_not_import_the_parser():
    code = (
        "import sys, fairgate.infra.config.schema, fairgate.infra.config.secrets,"
        "fairgate.infra.config.values, fairgate.infra.config.diagnostics;"
        "print({'hcl2', 'lark'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
