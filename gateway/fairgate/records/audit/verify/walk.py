"""Checks a log from its start: entries, the checkpoint that covers them, and so on. No I/O.

Which keys may sign:

- A key that the verifier was given is trusted, and so is one that a trusted key hands over to.
- A key is retired once it has handed over or another has signed. It never signs again.
- Other keys may sign only before the first trusted one, whose hash then covers all before it.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from fairgate.records.audit.events import PRUNED
from fairgate.records.audit.formats import ORIGIN, Checkpoint, Entry, entry_hash
from fairgate.records.audit.verify.verdict import Report, Tampered, span

MAX_KEYS = 1000


class Trust:
    """Applies the rules for keys to checkpoints, in order."""

    def __init__(self, keys: Collection[str]) -> None:
        """With no keys, any signer is accepted, but signatures must still be valid."""
        self.seen_trusted = False
        self._given = keys
        self._trusted = set(keys)
        self._retired: set[str] = set()
        self._firsts: dict[str, Checkpoint] = {}  # of each key, in order

    def check(self, checkpoint: Checkpoint) -> None:
        key, seq, first = checkpoint.key, checkpoint.seq, checkpoint.previous + 1
        if not checkpoint.is_genuine:
            raise Tampered("bad_signature", first, f"The signature of checkpoint {seq} is wrong.")
        if key in self._retired:
            message = f"Checkpoint {seq} is signed by {key}, which had been replaced by then."
            raise Tampered("retired_key", first, message)
        if key in self._trusted:
            self.seen_trusted = True
            self._trusted.update(filter(None, [checkpoint.next_key]))
        elif self.seen_trusted or len(self._firsts) >= MAX_KEYS:
            raise _unknown(checkpoint)
        if key not in self._firsts:
            self._retired.update(self._firsts)
            self._firsts[key] = checkpoint
        if checkpoint.next_key:
            self._retired.add(key)

    def finish(self) -> None:
        if self._given and self._firsts and not self.seen_trusted:
            raise _unknown(next(iter(self._firsts.values())))

    def notes(self) -> Iterator[str]:
        for key, first in self._firsts.items() if self._given else ():
            if key not in self._trusted:
                yield f"The earlier key {key} was not given. A trusted key signed after it."
            elif key not in self._given:
                yield (
                    f"From checkpoint {first.seq} on, the log is signed by {key}, to which a"
                    " trusted key handed over. Confirm that change with the operator."
                )
        for key in self._given if self._firsts else ():
            if key not in self._firsts:
                yield f"The key {key} has signed none of these checkpoints."


def _unknown(checkpoint: Checkpoint) -> Tampered:
    message = (
        f"Checkpoint {checkpoint.seq} is signed by {checkpoint.key}, which you did not give and"
        " which no trusted key handed over to. The log is forged, or you hold the wrong key."
    )
    return Tampered("unknown_key", checkpoint.previous + 1, message)


class _Prune(msgspec.Struct):
    through: int


class Walk:
    """How far a log has been checked. Its methods raise `Tampered`."""

    def __init__(self, keys: Collection[str]) -> None:
        self.trust = Trust(keys)
        self.start = 0  # the last entry that is gone
        self.last = 0  # the last good entry
        self.pruned_through = 0  # as announced in entries that a checkpoint covers
        self._hash = ORIGIN
        self._checkpoints = self._announced = 0
        self._newest: Checkpoint | None = None

    @property
    def signed_through(self) -> int:
        return self._newest.seq if self._newest else 0

    def start_after(self, checkpoint: Checkpoint) -> None:
        """Starts after a checkpoint, for a log whose entries up to there are gone."""
        self.trust.check(checkpoint)
        self.start = self.last = checkpoint.seq
        self._hash, self._newest = checkpoint.hash, checkpoint

    def entries(self, entries: Sequence[Entry], count: int | None = None) -> None:
        """Checks the first `count` entries. The rest only help to explain a fault."""
        for index, entry in enumerate(entries[:count]):
            if entry.seq != self.last + 1 or entry_hash(self._hash, entry) != entry.hash:
                raise _diagnose(self.last + 1, self._hash, entries[index:])
            self.last, self._hash = entry.seq, entry.hash
            if entry.action == PRUNED and entry.kind == "system":
                with suppress(ValueError):
                    self._announced = msgspec.json.decode(entry.detail, type=_Prune).through

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        """Checks that the checkpoint signs exactly the entries so far."""
        seq, first = checkpoint.seq, self.signed_through + 1
        self.trust.check(checkpoint)
        if seq > self.last:
            raise missing(self.last + 1, seq)
        if checkpoint.previous != self.signed_through:
            message = f"Checkpoint {seq} follows checkpoint {checkpoint.previous}, which is gone."
            raise Tampered("checkpoint_missing", first, message)
        if (seq, checkpoint.hash) != (self.last, self._hash):
            message = (
                f"Checkpoint {seq} signed something other than the present {span(first, seq)}."
            )
            raise Tampered("history_rewritten", first, message)
        self._newest, self.pruned_through = checkpoint, self._announced
        self._checkpoints += 1

    def report(self, failure: Tampered | None) -> Report:
        entries, newest = self.last - self.start, self._newest
        return Report(
            ok=failure is None,
            first=self.start + 1 if entries else 0,
            last=self.last,
            entries=entries,
            checkpoints=self._checkpoints,
            unsigned=self.last - self.signed_through,
            signed=self.trust.seen_trusted,
            signed_at=datetime.fromtimestamp(newest.time_ms / 1000, UTC) if newest else None,
            problems=[failure.problem] if failure else [],
            notes=[] if failure else list(self.trust.notes()),
        )


def missing(first: int, last: int) -> Tampered:
    return Tampered("entries_missing", first, f"The log lacks {span(first, last)}.")


def _diagnose(seq: int, previous: str, entries: Sequence[Entry]) -> Tampered:
    """Explains why `entries[0]` is not entry `seq`, from the entries after it."""
    odd = entries[0]
    displaced = any(_fits(entry, seq, previous) for entry in entries[1:])
    # Whether the odd one has a rightful place further on, whatever the numbers have been made.
    if displaced and any(
        _fits(odd, place, entry.hash) for entry in entries[1:] for place in (entry.seq + 1, seq + 1)
    ):
        return Tampered("entries_reordered", seq, f"Entry {seq} has changed places with another.")
    if displaced or odd.seq < seq:
        return Tampered("entry_inserted", seq, f"An entry has been inserted before entry {seq}.")
    if odd.seq > seq:
        return missing(seq, odd.seq - 1)
    message = f"Entry {seq} does not match its hash: it was edited, or belongs elsewhere."
    return Tampered("entry_altered", seq, message)


def _fits(entry: Entry, seq: int, previous: str) -> bool:
    try:
        return entry_hash(previous, replace(entry, seq=seq)) == entry.hash
    except (ValueError, TypeError):  # `previous` is no hash
        return False
