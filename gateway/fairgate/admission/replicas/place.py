"""A replica's last place among the others, kept on disk for a restart while Valkey is away.

Processes that share a folder, as workers do, each lock a file of their own. So a place is taken
over only from a process that has ended, and only once.
"""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
from msgspec import Struct

from fairgate.admission.replicas.exclusion import lock_file
from fairgate.admission.replicas.messages import Roster

# Replicas that are stopped in turn see ever fewer others, and the last would come back with all.
SHRINK_SECONDS = 60.0


class Place(Struct):
    valkey: str  # its fingerprint
    replica: str
    roster: Roster

    @property
    def size(self) -> int:
        return self.roster.part(self.replica)[1]


class PlaceFile:
    """Locks the folder's first free file, and reads the place that a predecessor left in it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in count():
            path = folder / f"{number}.json"
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            if lock_file(self._descriptor, shared=False):
                break
            self.close()
        self.place: Place | None = None
        self._fewer_since: float | None = None
        with suppress(ValueError):  # it is new, or a crash has torn it
            self.place = msgspec.json.decode(path.read_bytes(), type=Place)

    def keep(self, place: Place, now: float) -> None:
        """Saves the place. One among fewer replicas is saved only after `SHRINK_SECONDS`."""
        old = self.place
        if old is not None and old.valkey == place.valkey and place.size < old.size:
            self._fewer_since = self._fewer_since or now
            if now < self._fewer_since + SHRINK_SECONDS:
                return
        self._fewer_since = None
        if place != old:
            data = msgspec.json.encode(place)
            with suppress(OSError):  # a full disk: the next call tries again
                if os.pwrite(self._descriptor, data, 0) == len(data):
                    os.ftruncate(self._descriptor, len(data))
                    self.place = place

    def close(self) -> None:
        os.close(self._descriptor)
