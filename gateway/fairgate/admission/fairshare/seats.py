"""For engines that cannot preempt: which owners are stuck, and which borrower should go.

An engine does not say whom it is running, so this follows it: a request has a seat if it came
while there was one, was next when one freed, or has begun to answer.

That alone decides under `reclaim = "cancel"`. Under "auto" the engine may have made room by
itself, or have more slots than the configuration says, so its readings must show the wait too.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain

from fairgate.admission.fairshare.fleet import Engine, Fleet
from fairgate.admission.fairshare.messages import FIRST_BORROWER_PRIORITY, STALL_SECONDS, Gauges
from fairgate.admission.fairshare.ticket import Entry

# Where an engine has no gauges, a silent stream is evidence only once its prompt must have been
# read: at this pace, which is about 100 tokens a second.
SLOWEST_BYTES_PER_SECOND = 400


class _Room:
    def __init__(self, slots: float) -> None:
        self.free = self.slots = slots
        self.seated: dict[Entry, None] = {}
        # Those without a seat. Each owner has the engine's count of preemptions when it came.
        self.owners: OrderedDict[Entry, int | None] = OrderedDict()
        self.borrowers: OrderedDict[Entry, None] = OrderedDict()
        self.suspect = False  # the last reading showed an owner waiting


class Seats:
    def __init__(self, fleet: Fleet, grace: float, *, needs_evidence: bool = False) -> None:
        # A paused stream takes a moment to show as one.
        self._grace = max(grace, 1.5 * STALL_SECONDS) if needs_evidence else grace
        self._needs_evidence = needs_evidence
        self._engines = fleet.engines
        self._rooms = {name: _Room(engine.slots) for name, engine in fleet.engines.items()}
        self._patience: OrderedDict[Entry, float] = OrderedDict()  # standing owners' deadlines

    def enter(self, ticket: Entry, now: float) -> None:
        room = self._rooms[ticket.engine]
        if room.free >= ticket.ask.weight and not (room.owners or room.borrowers):
            return self._seat(room, ticket)
        if ticket.priority < FIRST_BORROWER_PRIORITY:
            room.owners[ticket] = self._engines[ticket.engine].preemptions
            self._patience[ticket] = now + self._grace
        else:
            room.borrowers[ticket] = None
        self._fill(room)
        if ticket.answering or ticket.flowing is not None:
            self.answering(ticket)

    def answering(self, ticket: Entry) -> None:
        room = self._rooms[ticket.engine]
        # One of several sequences answering says nothing of the others.
        if ticket not in room.seated and ticket.ask.weight == 1:
            self._unqueue(room, ticket)
            self._seat(room, ticket)

    def leave(self, ticket: Entry) -> None:
        room = self._rooms[ticket.engine]
        if ticket in room.seated:
            del room.seated[ticket]
            room.free += ticket.ask.weight
        else:
            self._unqueue(room, ticket)
        if room.owners or room.borrowers:
            self._fill(room)

    def next_deadline(self) -> float | None:
        return None if self._needs_evidence else next(iter(self._patience.values()), None)

    def victim(self, now: float) -> Entry | None:
        """A borrower in the way of an owner whose grace is over. Call `leave` for it."""
        while (deadline := self.next_deadline()) is not None and deadline <= now:
            owner = next(iter(self._patience))
            if victim := self.victim_for(owner):
                return victim
            self._patience[owner] = now + self._grace
            self._patience.move_to_end(owner)
        return None

    def victim_for(self, owner: Entry) -> Entry | None:
        """A borrower in this owner's way, if it has no seat. Call `leave` for it."""
        room = self._rooms[owner.engine]
        borrowers = [ticket for ticket in room.seated if ticket.borrows]
        # Nobody is cut off in vain: together they must make room.
        room_made = room.free + sum(each.ask.weight for each in borrowers)
        if owner in room.owners and borrowers and room_made >= _needs(room, owner):
            return max(reversed(borrowers), key=self._expendability)
        return None

    def proven_stuck(self, engine: Engine, gauges: Gauges | None, now: float) -> list[Entry]:
        """The owners past their grace whom this reading and the one before show to be waiting."""
        room = self._rooms[engine.key]
        if not self._needs_evidence:
            return []
        stuck = self._shown_waiting(room, gauges, now) if room.owners else []
        confirmed, room.suspect = room.suspect, bool(stuck)
        return [owner for owner in stuck if confirmed and self._patience[owner] <= now]

    def _shown_waiting(self, room: _Room, gauges: Gauges | None, now: float) -> list[Entry]:
        if gauges is None:
            if any(ticket.flowing is False for ticket in room.seated):
                return []
            return [
                owner
                for owner in room.owners
                if owner.ask.stream
                and self._patience[owner] + owner.ask.size / SLOWEST_BYTES_PER_SECOND <= now
            ]
        # Take from the engine's queue whoever else may be in it. The rest are owners.
        streams = [ticket for ticket in room.seated if ticket.ask.stream]
        waiting = gauges.waiting - _weigh(room.borrowers)
        waiting -= _weigh(ticket for ticket in streams if not ticket.flowing)
        # A whole answer shows no progress, so only the engine's count tells of its pause.
        before = next(iter(room.owners.values()))
        if before is not None:
            unseen = _weigh(room.seated) - _weigh(streams)
            waiting -= min(max(gauges.preemptions - before, 0), unseen)
        stuck = []
        for owner in reversed(room.owners):  # the engine admits the oldest first
            if waiting > 0:
                stuck.append(owner)
            waiting -= owner.ask.weight
        return stuck[::-1]

    def _expendability(self, ticket: Entry) -> tuple[bool, bool, bool, int]:
        # A silent stream may be stuck in the engine's queue, and closing it would free nothing.
        running = ticket.answering or not ticket.ask.stream
        # One that has sent its client nothing can be run again unnoticed.
        return not ticket.own, running, not ticket.answering, ticket.priority

    def _fill(self, room: _Room) -> None:
        while (ticket := next(chain(room.owners, room.borrowers), None)) is not None:
            # A borrower's sequences trickle in as seats free; an owner is due all of its own.
            if room.free < (_needs(room, ticket) if ticket in room.owners else 1):
                return
            self._unqueue(room, ticket)
            self._seat(room, ticket)

    def _seat(self, room: _Room, ticket: Entry) -> None:
        room.seated[ticket] = None
        room.free -= ticket.ask.weight

    def _unqueue(self, room: _Room, ticket: Entry) -> None:
        room.owners.pop(ticket, None)
        room.borrowers.pop(ticket, None)
        self._patience.pop(ticket, None)


def _weigh(tickets: Iterable[Entry]) -> int:
    return sum(ticket.ask.weight for ticket in tickets)


def _needs(room: _Room, ticket: Entry) -> float:
    return min(ticket.ask.weight, room.slots)
