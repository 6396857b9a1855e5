"""For engines that cannot preempt: which owners are stuck, and which borrower should go.

An engine does not say whom it is running, so this follows it: a request has a seat if it came
while there was one, was next when one freed, or has begun to answer.
"""

from collections import OrderedDict
from itertools import chain

from fairgate.fairshare.fleet import Fleet
from fairgate.fairshare.messages import FIRST_BORROWER_PRIORITY
from fairgate.fairshare.ticket import Ticket


class _Room:
    def __init__(self, slots: float) -> None:
        self.free = self.slots = slots
        self.seated: dict[Ticket, None] = {}
        self.owners: OrderedDict[Ticket, None] = OrderedDict()
        self.borrowers: OrderedDict[Ticket, None] = OrderedDict()


class Seats:
    def __init__(self, fleet: Fleet, grace: float) -> None:
        self._grace = grace
        self._rooms = {name: _Room(engine.slots) for name, engine in fleet.engines.items()}
        self._patience: OrderedDict[Ticket, float] = OrderedDict()  # standing owners' deadlines

    def enter(self, ticket: Ticket, now: float) -> None:
        room = self._rooms[ticket.engine]
        if ticket.priority < FIRST_BORROWER_PRIORITY:
            room.owners[ticket] = None
            self._patience[ticket] = now + self._grace
        else:
            room.borrowers[ticket] = None
        self._fill(room)
        if ticket.answering:
            self.answering(ticket)

    def answering(self, ticket: Ticket) -> None:
        room = self._rooms[ticket.engine]
        # One of several sequences answering says nothing of the others.
        if ticket not in room.seated and ticket.ask.weight == 1:
            self._seat(room, ticket)

    def leave(self, ticket: Ticket) -> None:
        room = self._rooms[ticket.engine]
        self._unqueue(room, ticket)
        if ticket in room.seated:
            del room.seated[ticket]
            room.free += ticket.ask.weight
        self._fill(room)

    def next_deadline(self) -> float | None:
        return next(iter(self._patience.values()), None)

    def victim(self, now: float) -> Ticket | None:
        """A borrower in the way of an owner whose grace is over. Call `leave` for it."""
        while (deadline := self.next_deadline()) is not None and deadline <= now:
            owner = next(iter(self._patience))
            room = self._rooms[owner.engine]
            borrowers = [ticket for ticket in room.seated if ticket.borrows]
            # Nobody is cut off in vain: together they must make room.
            room_made = room.free + sum(each.ask.weight for each in borrowers)
            if borrowers and room_made >= _needs(room, owner):
                return max(reversed(borrowers), key=self._expendability)
            self._patience[owner] = now + self._grace
            self._patience.move_to_end(owner)
        return None

    def _expendability(self, ticket: Ticket) -> tuple[bool, bool, bool, int]:
        # A silent stream may be stuck in the engine's queue, and closing it would free nothing.
        running = ticket.answering or not ticket.ask.stream
        # One that has sent its client nothing can be run again unnoticed.
        return not ticket.own, running, not ticket.answering, ticket.priority

    def _fill(self, room: _Room) -> None:
        while (ticket := next(chain(room.owners, room.borrowers), None)) is not None:
            # A borrower's sequences trickle in as seats free; an owner is due all of its own.
            if room.free < (_needs(room, ticket) if ticket in room.owners else 1):
                return
            self._seat(room, ticket)

    def _seat(self, room: _Room, ticket: Ticket) -> None:
        self._unqueue(room, ticket)
        room.seated[ticket] = None
        room.free -= ticket.ask.weight

    def _unqueue(self, room: _Room, ticket: Ticket) -> None:
        room.owners.pop(ticket, None)
        room.borrowers.pop(ticket, None)
        self._patience.pop(ticket, None)


def _needs(room: _Room, ticket: Ticket) -> float:
    return min(ticket.ask.weight, room.slots)
