"""The objects that wait on disk for delivery.

`state_dir/spool` has numbered folders, the slots. Each belongs to the process that has locked it,
and has a folder for each export. An object is a file `TIME-RANDOM.object` there: a line of JSON,
then the bytes. Spools outlive upgrades, so a field added to that line needs a default.
"""

import fcntl
import hashlib
import logging
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from secrets import token_hex
from time import time, time_ns
from typing import NamedTuple, TypeVar

import msgspec

from fairgate.infra.objects.folder import DRAFT_PREFIX, make_folder, publish, sync_folder
from fairgate.wire.contracts.exporter import Failure, Put

KEPT_FAILURES = 16
MAX_LABEL_BYTES = 4096
DAMAGED = "its file in the spool is damaged"

T = TypeVar("T")

log = logging.getLogger("fairgate")


class SpoolFull(Exception):
    pass


class Label(msgspec.Struct, frozen=True):
    """The first line of an object's file."""

    key: str
    lock: bool
    sha256: str
    check: int | None = None  # of `key` and `lock`; older releases wrote none


class Item(NamedTuple):
    time_ns: int
    path: Path
    label: Label
    size: int


class Spool:
    """One export's waiting objects, oldest first. The methods block, and are thread-safe."""

    def __init__(self, slot: Path, export: str) -> None:
        self.size = 0
        self.failed = 0
        self.last_failure: Failure | None = None
        self.oldest_ns: int | None = None
        self._folder = slot / export
        self._failed_folder = self._folder / "failed"
        self._items: dict[Label, Item] = {}
        self._clock = 0
        self._lock = threading.RLock()
        make_folder(self._failed_folder)
        for note in sorted(self._failed_folder.glob("*.json"))[-1:]:
            self.last_failure = _decoded(note.read_bytes(), Failure)
        self._load(list(self._folder.glob("*.object")))
        self.adopt()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, put: Put, max_objects: int, max_bytes: int) -> None:
        """Stores the object durably, or raises `SpoolFull`. An empty spool takes any size."""
        digest = hashlib.sha256(put.body).hexdigest()
        label = Label(put.key, put.lock, digest, _checksum(put.key, put.lock))
        head = msgspec.json.encode(label) + b"\n"
        size = len(head) + len(put.body)
        with self._lock:
            if label in self._items:
                return
            if self._items and (len(self) >= max_objects or self.size + size > max_bytes):
                raise SpoolFull
            self._clock = max(self._clock + 1, time_ns())  # the order outlasts a clock set back
            path = self._folder / f"{self._clock:020}-{token_hex(4)}.object"
            publish(path, head, put.body, mode=0o600)
            self._items[label] = Item(self._clock, path, label, size)
            self._update_totals(size)

    def first(self, *, unlocked_only: bool) -> Item | None:
        with self._lock:
            items = self._items.values()
            return next((item for item in items if not (unlocked_only and item.label.lock)), None)

    def read(self, item: Item) -> bytes | None:
        """Returns the object's bytes, or None if the file is no longer what was written."""
        try:
            body = item.path.read_bytes().partition(b"\n")[2]
        except FileNotFoundError:
            return None
        return body if hashlib.sha256(body).hexdigest() == item.label.sha256 else None

    def remove(self, item: Item) -> None:
        # Not synced: a file that comes back is only found to have been delivered.
        with self._lock:
            item.path.unlink(missing_ok=True)
            if self._items.pop(item.label, None):
                self._update_totals(-item.size)

    def give_up(self, item: Item, reason: str) -> None:
        """Moves the object to the folder `failed`, with a note of the reason."""
        with self._lock:
            self._set_aside(item.path, item.label.key, reason)
            self.remove(item)

    def adopt(self) -> None:
        """Takes over the objects that ended processes have left for this export."""
        with self._lock:
            self._load(adopt_orphans(self._folder.parent, self._folder.name))

    def _load(self, paths: list[Path]) -> None:
        if not paths:
            return
        items = list(self._items.values())
        for path in paths:
            with path.open("rb") as file:
                label = _decoded(file.readline(MAX_LABEL_BYTES), Label)
            stamp = path.name.partition("-")[0]
            if (
                label
                and label.check in (None, _checksum(label.key, label.lock))
                and stamp.isdecimal()
            ):
                items.append(Item(int(stamp), path, label, path.stat().st_size))
            else:
                self._set_aside(path, path.name, DAMAGED)
        # Of two copies, the one that was here stays, since it may be on its way. It takes the
        # earlier place.
        merged: dict[Label, Item] = {}
        for item in sorted(items, key=lambda item: item.time_ns):
            self._clock = max(self._clock, item.time_ns)
            if merged.setdefault(item.label, self._items.get(item.label, item)) is not item:
                item.path.unlink()
        self._items = merged
        self._update_totals(sum(item.size for item in merged.values()) - self.size)

    def _update_totals(self, change: int) -> None:
        self.size += change
        self.oldest_ns = next((item.time_ns for item in self._items.values()), None)

    def _set_aside(self, path: Path, key: str, reason: str) -> None:
        failure = Failure(key, reason, time())
        note = self._failed_folder / f"{time_ns():020}.json"
        publish(note, msgspec.json.encode(failure), mode=0o600)
        if path.exists():
            path.rename(note.with_suffix(".object"))
        self.failed += 1
        self.last_failure = failure
        export = self._folder.name
        log.error('export "%s" gave up %s: %s. See %s', export, key, reason, self._failed_folder)
        for old in sorted(self._failed_folder.glob("*.json"))[:-KEPT_FAILURES]:
            old.with_suffix(".object").unlink(missing_ok=True)
            old.unlink()


@contextmanager
def claim_slot(root: Path, instance: int) -> Iterator[Path]:
    """Locks and yields the instance's slot, or the next free one if another process has that."""
    root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in count(instance):
        slot = root / str(number)
        make_folder(slot)
        with _locked(slot) as mine:
            if mine:
                yield slot
                return


def adopt_orphans(slot: Path, export: str) -> list[Path]:
    """Moves here what ended processes have left for the export, and returns the new paths."""
    adopted = []
    for folder in slot.parent.glob(f"*/{export}"):
        if folder.parent == slot or not any(folder.glob("*.object")):
            continue
        with _locked(folder.parent) as orphaned:
            if orphaned:
                files = list(folder.glob("*.object"))
                adopted += [file.rename(slot / export / file.name) for file in files]
                sync_folder(slot / export)
                sync_folder(folder)
    if adopted:
        log.info('export "%s": took over %d objects of an ended exporter', export, len(adopted))
    return adopted


@contextmanager
def _locked(slot: Path) -> Iterator[bool]:
    """Yields whether the slot could be locked. If so, its unfinished files are deleted."""
    with (slot / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            mine = False
        else:
            mine = True
            for draft in slot.glob(f"*/{DRAFT_PREFIX}*"):
                draft.unlink()
        yield mine


def _checksum(key: str, lock: bool) -> int:
    return zlib.crc32(f"{key} {lock:d}".encode())


def _decoded(data: bytes, shape: type[T]) -> T | None:
    try:
        return msgspec.json.decode(data, type=shape)
    except ValueError:
        return None
