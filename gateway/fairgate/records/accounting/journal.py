"""The journal's files, and the thread on which they are read and written.

    OWNER.lock              locked for as long as the owner lives
    OWNER.00000001.jsonl    a segment
    OWNER.reserve           space set aside for a full disk: a segment that starts as empty lines
    *.rejected              lines that could not be stored, for a person to look at

Everything but `Disk` blocks, and is called through `Disk.run`.
"""

import asyncio
import errno
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import FileIO
from pathlib import Path
from time import monotonic
from typing import TypeVar, TypeVarTuple

from fairgate.infra.objects.folder import sync_folder
from fairgate.records.accounting.faults import JournalFull

SEGMENT_BYTES = 1 << 20
MAX_JOURNAL_BYTES = 1 << 30
MAX_REJECTED_BYTES = 64 << 20
RESERVE_BYTES = 4 << 20
# A disk with less room counts as full, so that a few freed blocks do not bring requests back.
PROBE_BYTES = 256 << 10
_SEGMENT_SUFFIXES = (".jsonl", ".reserve")

T = TypeVar("T")
Args = TypeVarTuple("Args")

DISK_TIMEOUT = 5.0


class JournalLock:
    """An exclusive lock on an owner's segments. The system releases it when the process dies."""

    def __init__(self, folder: Path, owner: str, file: FileIO) -> None:
        self.owner = owner
        self._folder = folder
        self._file = file

    @classmethod
    def take(cls, folder: Path, owner: str) -> "JournalLock | None":
        """Locks the owner's journal, or returns None if another process holds it."""
        lock = cls(folder, owner, _open_private(folder / f"{owner}.lock", "a"))
        held = False
        try:
            with suppress(BlockingIOError):
                fcntl.flock(lock._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = lock.intact()
        finally:
            if not held:
                lock._file.close()
        return lock if held else None

    def intact(self) -> bool:
        """Whether the locked file still exists. A lock on a deleted file keeps nobody out."""
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), Path(self._file.name).stat())
        except FileNotFoundError:
            return False

    def release(self) -> None:
        """Unlocks, and deletes the lock file if no segment is left."""
        with self._file:
            if not segments_of(self._folder, self.owner):
                Path(self._file.name).unlink(missing_ok=True)

    def abandon(self) -> None:
        """Unlock without touching the disk. The next search for orphans tidies up."""
        self._file.close()


class Reserve:
    """A file whose blocks are taken beforehand, so that it can be written on a full disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = _open_private(path, "x")
        self._used = 0
        self._written = False  # also by a save that failed halfway

    def save(self, data: bytes) -> None:
        """Writes and syncs lines after those that it holds."""
        self._written = True
        self._file.seek(self._used)
        _write_durably(self._file, data)
        self._used += len(data)

    def renew(self) -> None:
        """Empties it, and grows it to its full size or an eighth of the disk's room."""
        size = self._file.seek(0, os.SEEK_END)
        if self._written:
            self._used = self._file.seek(0)
            _write_durably(self._file, b"\n" * size)
            self._written = False
        wanted = min(RESERVE_BYTES, shutil.disk_usage(self.path.parent).free // 8)
        if wanted > size:
            _write_durably(self._file, b"\n" * (wanted - size))
            sync_folder(self.path.parent)

    def close(self, *, keep: bool) -> None:
        self._file.close()
        if not keep:
            self.path.unlink(missing_ok=True)


class Journal:
    """This process's segments and its reserve. Nothing is created before the first call."""

    def __init__(self, folder: Path) -> None:
        self.records = 0
        self._folder = folder
        self._lock: JournalLock | None = None
        self._serial = 0
        self._bytes = 0
        # Oldest first: the bytes and records in each.
        self._segments: dict[Path, tuple[int, int]] = {}
        self._open: FileIO | None = None
        self._reserve: Reserve | None = None

    def append(self, data: bytes, count: int) -> None:
        """Writes and syncs `count` lines. After an `OSError` they are not in the journal."""
        self._require_room(len(data))
        file = self._open or self._start_segment()
        path = Path(file.name)
        size, records = self._segments[path]
        try:
            _write_durably(file, data)
        except OSError:
            self._undo_append(file, size)
            raise
        self._segments[path] = (size + len(data), records + count)
        self._bytes += len(data)
        self.records += count
        if size + len(data) >= SEGMENT_BYTES:
            self.seal()

    def check(self) -> None:
        """Raises `OSError` unless there is room for many more records."""
        self._require_room(PROBE_BYTES)
        self._locked()
        probe(self._folder)

    def save_in_reserve(self, data: bytes) -> None:
        """Keeps lines that `append` refused, for replay if this process ends."""
        self._own_reserve().save(data)

    def renew_reserve(self) -> None:
        """Sets space aside. Whatever was saved in it must be durable elsewhere by now."""
        self._own_reserve().renew()

    def seal(self) -> None:
        """Close the open segment, so that it can be replayed."""
        file, self._open = self._open, None
        if file:
            file.close()

    def sealed(self) -> list[Path]:
        """The closed segments, oldest first."""
        segments = list(self._segments)
        return segments[:-1] if self._open else segments

    def remove(self, path: Path) -> int:
        """Deletes a segment, and returns how many records it held."""
        path.unlink(missing_ok=True)
        size, records = self._segments.pop(path, (0, 0))
        self._bytes -= size
        self.records -= records
        return records

    def close(self, keep_reserve: bool = False) -> None:
        """Unlocks the journal. Segments that remain become an orphan."""
        lock, self._lock = self._lock, None
        try:
            self.seal()
            if self._reserve:
                self._reserve.close(keep=keep_reserve)
        finally:
            if lock:
                lock.release()

    def _require_room(self, size: int) -> None:
        if self._bytes + size > MAX_JOURNAL_BYTES:
            raise JournalFull(errno.EFBIG, "the journal has reached its size limit")

    def _own_reserve(self) -> Reserve:
        path = self._folder / f"{self._locked().owner}.reserve"
        if self._reserve and not (self._reserve.path == path and path.exists()):
            self._reserve.close(keep=True)
            self._reserve = None
        self._reserve = self._reserve or Reserve(path)
        return self._reserve

    def _start_segment(self) -> FileIO:
        self._serial += 1
        path = self._folder / f"{self._locked().owner}.{self._serial:08}.jsonl"
        file = self._open = _open_private(path, "x")
        self._segments[path] = (0, 0)
        try:
            sync_folder(self._folder)
        except OSError:
            self._undo_append(file, 0)
            raise
        return file

    def _locked(self) -> JournalLock:
        if self._lock and not self._lock.intact():
            self._lock.abandon()
            self._lock = None
        # More than one pass only if a search for orphans meets the new file before it is locked.
        while self._lock is None:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._lock = JournalLock.take(self._folder, f"{os.getpid()}-{secrets.token_hex(6)}")
        return self._lock

    def _undo_append(self, file: FileIO, size: int) -> None:
        # If this fails as well, the torn line is the last of its segment and harms no other.
        with suppress(OSError):
            file.truncate(size)
        self.seal()
        if not size:
            self.remove(Path(file.name))


def probe(folder: Path) -> None:
    """Raises `OSError` unless the folder's disk takes `PROBE_BYTES`. It leaves no file."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(PROBE_BYTES))


def owners(folder: Path) -> list[str]:
    """Everyone with a lock file or a segment here, alive or not."""
    try:
        paths = [path for path in folder.iterdir() if path.suffix in (".lock", *_SEGMENT_SUFFIXES)]
    except FileNotFoundError:
        return []
    return sorted({_owner_of(path) for path in paths})


def segments_of(folder: Path, owner: str) -> list[Path]:
    paths = (path for path in folder.glob("*") if path.suffix in _SEGMENT_SUFFIXES)
    return sorted(path for path in paths if _owner_of(path) == owner)


def write_rejected(path: Path, lines: list[bytes]) -> None:
    """Saves lines that cannot be stored, within the size limit for all such files."""
    data = b"".join(line + b"\n" for line in lines)
    kept = sum(other.stat().st_size for other in path.parent.glob("*.rejected"))
    if kept + len(data) > MAX_REJECTED_BYTES:
        raise OSError(errno.EFBIG, "the rejected lines have reached their size limit")
    with _open_private(path, "w") as file:
        _write_durably(file, data)
    sync_folder(path.parent)


def _owner_of(path: Path) -> str:
    return path.name.partition(".")[0]


def _open_private(path: Path, mode: str) -> FileIO:
    return FileIO(str(path), mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def _write_durably(file: FileIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(file.fileno(), rest) :]
    os.fsync(file.fileno())


class Disk:
    """Runs blocking calls in order on one thread. A call that hangs raises `OSError`."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="fairgate-journal")
        self._busy_since: float | None = None

    def busy_for(self) -> float:
        """The seconds that the running call has taken so far, or 0."""
        since = self._busy_since
        return 0 if since is None else monotonic() - since

    async def run(self, work: Callable[[*Args], T], *args: *Args) -> T:
        # Calls must not pile up, each with its data, behind one that never returns.
        if self.busy_for() < DISK_TIMEOUT:
            job = asyncio.wrap_future(self._thread.submit(self._timed, lambda: work(*args)))
            try:
                async with asyncio.timeout(DISK_TIMEOUT):
                    return await job
            except TimeoutError:
                pass
        raise OSError(errno.EIO, f"the disk did not answer within {DISK_TIMEOUT:g} s")

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _timed(self, work: Callable[[], T]) -> T:
        self._busy_since = monotonic()
        try:
            return work()
        finally:
            self._busy_since = None
