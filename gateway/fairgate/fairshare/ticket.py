"""The scheduler's note of one request, from its arrival to its end."""

from fairgate.fairshare.accounts import Path
from fairgate.fairshare.messages import FIRST_BORROWER_PRIORITY, Ask


class Ticket:
    def __init__(self, ask: Ask, path: Path, now: float) -> None:
        self.ask = ask
        self.path = path
        self.org = path[0]
        self.since = now
        self.waited = 0.0
        self.engine = ""
        self.placed = False
        self.priority = 0  # as the engine was told; a promotion cannot change it
        self.own = 0  # how much of its weight is within its organisation's reservation
        self.answering = False  # its client has had content
        self.counted = False  # not while it waits, nor while its engine is down

    @property
    def borrows(self) -> bool:
        return self.priority >= FIRST_BORROWER_PRIORITY and self.own < self.ask.weight
