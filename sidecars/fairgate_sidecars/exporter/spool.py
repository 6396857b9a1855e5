"""One export's objects on disk, oldest first.

Each is a file `TIME-RANDOM.object`: a line of JSON, then the bytes. Spools outlive upgrades, so a
field added to that line needs a default. The methods block, and take turns.

The numbered folders under `state_dir/spool`. Each belongs to the process that has locked it.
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

log = logging.getLogger("fairgate")


@contextmanager
def own_slot(root: Path, instance: int) -> Iterator[Path]:
    """The instance's folder, or the next free one if another process has that."""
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


KEPT_FAILURES = 16
MAX_LABEL_BYTES = 4096
DAMAGED = "its file in the spool is damaged"

T = TypeVar("T")


class SpoolFull(Exception):
    pass


class Label(msgspec.Struct, frozen=True):
    key: str
    lock: bool
    sha256: str
    check: int | None = None  # of `key` and `lock`; older releases wrote none


def _check(key: str, lock: bool) -> int:
    return zlib.crc32(f"{key} {lock:d}".encode())


class Item(NamedTuple):
    time_ns: int
    path: Path
    label: Label
    size: int


class Spool:
    def __init__(self, slot: Path, export: str) -> None:
        self.size = 0
        self.failed = 0
        self.last_failure: Failure | None = None
        self.oldest_ns: int | None = None
        self._folder = slot / export
        self._aside = self._folder / "failed"
        self._items: dict[Label, Item] = {}
        self._clock = 0
        self._turn = threading.RLock()
        make_folder(self._aside)
        for note in sorted(self._aside.glob("*.json"))[-1:]:
            self.last_failure = _decoded(note.read_bytes(), Failure)
        self._take(list(self._folder.glob("*.object")))
        self.adopt()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, put: Put, max_objects: int, max_bytes: int) -> None:
        """Durable on return. An empty spool takes an object of any size."""
        digest = hashlib.sha256(put.body).hexdigest()
        label = Label(put.key, put.lock, digest, _check(put.key, put.lock))
        head = msgspec.json.encode(label) + b"\n"
        size = len(head) + len(put.body)
        with self._turn:
            if label in self._items:
                return
            if self._items and (len(self) >= max_objects or self.size + size > max_bytes):
                raise SpoolFull
            self._clock = max(self._clock + 1, time_ns())  # the order outlasts a clock set back
            path = self._folder / f"{self._clock:020}-{token_hex(4)}.object"
            publish(path, head, put.body, mode=0o600)
            self._items[label] = Item(self._clock, path, label, size)
            self._count(size)

    def first(self, *, unlocked_only: bool) -> Item | None:
        with self._turn:
            items = self._items.values()
            return next((item for item in items if not (unlocked_only and item.label.lock)), None)

    def read(self, item: Item) -> bytes | None:
        """None if the file is no longer what was written."""
        try:
            body = item.path.read_bytes().partition(b"\n")[2]
        except FileNotFoundError:
            return None
        return body if hashlib.sha256(body).hexdigest() == item.label.sha256 else None

    def remove(self, item: Item) -> None:
        # Not synced: a file that comes back is only found to have been delivered.
        with self._turn:
            item.path.unlink(missing_ok=True)
            if self._items.pop(item.label, None):
                self._count(-item.size)

    def give_up(self, item: Item, reason: str) -> None:
        with self._turn:
            self._set_aside(item.path, item.label.key, reason)
            self.remove(item)

    def adopt(self) -> None:
        with self._turn:
            self._take(adopt_orphans(self._folder.parent, self._folder.name))

    def _take(self, paths: list[Path]) -> None:
        if not paths:
            return
        items = list(self._items.values())
        for path in paths:
            with path.open("rb") as file:
                label = _decoded(file.readline(MAX_LABEL_BYTES), Label)
            stamp = path.name.partition("-")[0]
            if label and label.check in (None, _check(label.key, label.lock)) and stamp.isdecimal():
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
        self._count(sum(item.size for item in merged.values()) - self.size)

    def _count(self, change: int) -> None:
        self.size += change
        self.oldest_ns = next((item.time_ns for item in self._items.values()), None)

    def _set_aside(self, path: Path, key: str, reason: str) -> None:
        failure = Failure(key, reason, time())
        note = self._aside / f"{time_ns():020}.json"
        publish(note, msgspec.json.encode(failure), mode=0o600)
        if path.exists():
            path.rename(note.with_suffix(".object"))
        self.failed += 1
        self.last_failure = failure
        log.error('export "%s" gave up %s: %s. See %s', self._folder.name, key, reason, self._aside)
        for old in sorted(self._aside.glob("*.json"))[:-KEPT_FAILURES]:
            old.with_suffix(".object").unlink(missing_ok=True)
            old.unlink()


def _decoded(data: bytes, shape: type[T]) -> T | None:
    try:
        return msgspec.json.decode(data, type=shape)
    except ValueError:
        return None
