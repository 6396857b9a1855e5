"""Which keys may sign which checkpoints. No I/O.

- A key that the verifier was given is trusted, and so is one that a trusted key hands over to.
- A key is retired once it has handed over or another has signed. It never signs again.
- Other keys may sign only before the first trusted one, whose hash then covers all before it.
"""

from collections.abc import Collection, Iterator

from fairgate.audit.checkpoints import Checkpoint
from fairgate.audit.verify.verdict import Tampered

MAX_KEYS = 1000


class Trust:
    def __init__(self, keys: Collection[str]) -> None:
        """With no key, only what needs none is checked."""
        self.vouched = False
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
            self.vouched = True
            self._trusted.update(filter(None, [checkpoint.next_key]))
        elif self.vouched or len(self._firsts) >= MAX_KEYS:
            raise _unknown(checkpoint)
        if key not in self._firsts:
            self._retired.update(self._firsts)
            self._firsts[key] = checkpoint
        if checkpoint.next_key:
            self._retired.add(key)

    def finish(self) -> None:
        if self._given and self._firsts and not self.vouched:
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
