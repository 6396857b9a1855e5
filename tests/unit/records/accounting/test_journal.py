import asyncio
import errno
import os
import shutil
import threading

import pytest

from fairgate.records.accounting import journal
from fairgate.records.accounting.journal import Journal, JournalLock


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state" / "journal"


@pytest.fixture
def own(folder):
    opened = Journal(folder)
    yield opened
    opened.close()


def test_a_journal_is_private_and_locked_until_its_owner_lets_go(own, folder):
    own.append(b"a\n", 1)
    (owner,) = journal.owners(folder)
    assert JournalLock.take(folder, owner) is None
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert {path.stat().st_mode & 0o777 for path in (folder, folder.parent)} == {0o700}

    own.close()
    claim = JournalLock.take(folder, owner)
    assert [path.read_bytes() for path in journal.segments_of(folder, owner)] == [b"a\n"]
    claim.release()


def test_a_failed_append_leaves_no_torn_line(own, monkeypatch):
    own.append(b"first\n", 1)
    write = os.write

    def fill_up(descriptor, data):
        write(descriptor, data[:3])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", fill_up)
        for _ in range(3):
            with pytest.raises(OSError, match="No space"):
                own.append(b"second\n", 1)
    own.append(b"third\n", 1)
    own.seal()
    assert [path.read_bytes() for path in own.sealed()] == [b"first\n", b"third\n"]
    assert own.records == 2


def test_segments_and_the_whole_are_bounded(own, monkeypatch):
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 4)
    monkeypatch.setattr(journal, "MAX_JOURNAL_BYTES", 8)
    for _ in range(4):
        own.append(b"a\n", 1)
    with pytest.raises(OSError, match="size limit"):
        own.append(b"b\n", 1)
    assert own.remove(own.sealed()[0]) == 2
    own.append(b"b\n", 1)
    assert own.records == 3


def test_a_deleted_folder_is_made_and_locked_again(own, folder):
    own.append(b"a\n", 1)
    own.seal()
    shutil.rmtree(folder)
    own.append(b"b\n", 1)
    (owner,) = journal.owners(folder)
    assert JournalLock.take(folder, owner) is None


def test_lines_kept_aside_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_REJECTED_BYTES", 6)
    journal.write_rejected(tmp_path / "a.rejected", [b"1", b"2"])
    with pytest.raises(OSError, match="size limit"):
        journal.write_rejected(tmp_path / "b.rejected", [b"3", b"4"])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"1\n2\n"]


async def test_a_hung_disk_fails_calls_without_queueing_them(monkeypatch):
    monkeypatch.setattr(journal, "DISK_TIMEOUT", 0.05)
    thread, unstuck, ran = journal.Disk(), threading.Event(), []
    try:
        while not ran:
            with pytest.raises(OSError, match="did not answer"):
                await thread.run(lambda: (ran.append("stuck"), unstuck.wait()))
        await asyncio.sleep(0.06)
        with pytest.raises(OSError, match="did not answer"):
            await thread.run(ran.append, "refused")
    finally:
        unstuck.set()
    monkeypatch.undo()
    await thread.run(ran.append, "recovered")
    thread.close()
    assert ran == ["stuck", "recovered"]
