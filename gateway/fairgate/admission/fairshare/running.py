"""The books of what is running: on which engine, and how much of it within a reservation.

Reserved slots that have just been freed.

An agent leaves a few milliseconds between one call and the next. Lending its slot in that gap
would mean reclaiming it at once, so the slot is kept from borrowers for a moment.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from math import ceil

from msgspec import Struct

from fairgate.admission.fairshare.accounts import Accounts, OrgAccount
from fairgate.admission.fairshare.fleet import Engine, Fleet
from fairgate.admission.fairshare.messages import FIRST_BORROWER_PRIORITY, Grant, PoolPolicy
from fairgate.admission.fairshare.seats import Seats
from fairgate.admission.fairshare.ticket import Entry


class Running:
    def __init__(self, accounts: Accounts, fleet: Fleet) -> None:
        self.running: dict[str, Entry] = {}
        self.load = 0
        self.capacity = 1  # of the engines in service
        self.stalled: set[Entry] = set()
        self.seats: Seats | None = None  # only where the gateway itself reclaims
        self._accounts = accounts
        self._fleet = fleet
        # Oldest first: the requests that are not wholly within the reservation.
        self._borrowing: dict[OrgAccount, OrderedDict[Entry, None]] = defaultdict(OrderedDict)

    def start(self, ticket: Entry, now: float) -> Grant:
        self.running[ticket.ask.id] = ticket
        ticket.waited = now - ticket.since
        self._count(ticket)
        ticket.priority = self._priority(ticket)
        return self._place(ticket, (), now)

    def adopt(self, ticket: Entry, grant: Grant) -> None:
        """It already runs. It counts from the next `start_over`."""
        self.running[ticket.ask.id] = ticket
        engine = self._fleet.include(grant.engine, grant.rank)
        ticket.engine, ticket.priority, ticket.waited = engine.key, grant.priority, grant.waited
        ticket.placed = True
        engine.load += ticket.ask.weight
        if ticket.flowing is False:
            self.stalled.add(ticket)

    def finish(self, ticket: Entry) -> None:
        del self.running[ticket.ask.id]
        self._unplace(ticket)
        if ticket.counted:
            self._uncount(ticket)

    def move(self, ticket: Entry, tried: Collection[str], now: float) -> Grant:
        if not ticket.ask.engines:
            return self._grant(ticket, self._fleet.engines[ticket.engine])
        self._unplace(ticket)
        if not ticket.counted:
            self._count(ticket)
            ticket.priority = self._priority(ticket)
        return self._place(ticket, tried, now)

    def answering(self, ticket: Entry) -> None:
        ticket.answering = True
        if self.seats is not None:
            self.seats.answering(ticket)

    def progress(self, ticket: Entry, flowing: bool) -> None:
        ticket.flowing = flowing
        (self.stalled.discard if flowing else self.stalled.add)(ticket)
        if self.seats is not None:
            self.seats.answering(ticket)

    def promote(self, org: OrgAccount) -> None:
        """Gives the organisation's free reserved slots to its oldest borrowers."""
        borrowing = self._borrowing[org]
        while borrowing and org.own < org.reserved:
            self._cover(next(iter(borrowing)))

    def follow_service(self) -> list[Entry]:
        """What hangs on an engine that is down or gone must not use up a shrunken reservation."""
        in_service = {engine.key for engine in self._fleet.in_service()}
        changed = [t for t in self.running.values() if t.counted != (t.engine in in_service)]
        # Owners first, so that they and not the borrowers get the reservation.
        for ticket in sorted(changed, key=lambda each: each.priority >= FIRST_BORROWER_PRIORITY):
            (self._uncount if ticket.counted else self._count)(ticket)
        return changed

    def start_over(self, policy: PoolPolicy, now: float) -> None:
        """Counts everything anew, after the reservations or the engines have changed."""
        self.seats = None
        if policy.cancel_after is not None:
            self.seats = Seats(self._fleet, policy.cancel_after)
        elif policy.evidence_after is not None:
            self.seats = Seats(self._fleet, policy.evidence_after, needs_evidence=True)
        for ticket in self.running.values():
            if ticket.counted:
                self._uncount(ticket)
            if self.seats is not None:
                self.seats.enter(ticket, now)
        self.follow_service()

    def _priority(self, ticket: Entry) -> int:
        if ticket.own == ticket.ask.weight:
            return int(ticket.ask.batch)
        rank = 0 if ticket.own else self._accounts.rank(ticket.org)
        return FIRST_BORROWER_PRIORITY + 10 * rank + ticket.ask.batch

    def _count(self, ticket: Entry) -> None:
        org, weight = ticket.org, ticket.ask.weight
        self._add_load(ticket, weight)
        if org.own + weight <= org.reserved:
            self._add_own(ticket, weight)
        else:
            self._cover(ticket)

    def _uncount(self, ticket: Entry) -> None:
        if ticket.own < ticket.ask.weight:
            del self._borrowing[ticket.org][ticket]
        self._add_load(ticket, -ticket.ask.weight)
        self._add_own(ticket, -ticket.own)

    def _cover(self, ticket: Entry) -> None:
        """Puts as much of it as fits within the reservation."""
        org, weight = ticket.org, ticket.ask.weight
        self._add_own(ticket, max(0, min(weight - ticket.own, org.reserved - org.own)))
        if ticket.own < weight:
            self._borrowing[org][ticket] = None
        else:
            self._borrowing[org].pop(ticket, None)

    def _add_load(self, ticket: Entry, change: int) -> None:
        ticket.counted = change > 0
        self.load += change
        org, team, key = ticket.path
        org.in_flight += change
        team.in_flight += change
        key.in_flight += change

    def _add_own(self, ticket: Entry, change: int) -> None:
        ticket.own += change
        ticket.org.own += change
        if ticket.placed:
            self._fleet.engines[ticket.engine].own += change

    def _place(self, ticket: Entry, tried: Collection[str], now: float) -> Grant:
        ask, is_owner = ticket.ask, ticket.priority < FIRST_BORROWER_PRIORITY
        engine = self._fleet.choose(ask, now, owner=is_owner, tried=tried)
        engine.load += ask.weight
        engine.own += ticket.own
        ticket.engine, ticket.placed = engine.key, True
        if self.seats is not None:
            self.seats.enter(ticket, now)
        return self._grant(ticket, engine)

    def _grant(self, ticket: Entry, engine: Engine) -> Grant:
        rank = engine.rank if engine.name in self._fleet.ranks else None
        # Rounded up, or a small owner would have no claim on any one of many engines.
        reserved = ceil(ticket.org.reserved * min(engine.slots, self.capacity) / self.capacity)
        return Grant(ticket.ask.id, engine.name, ticket.priority, ticket.waited, rank, reserved)

    def _unplace(self, ticket: Entry) -> None:
        engine = self._fleet.engines[ticket.engine]
        engine.load -= ticket.ask.weight
        engine.own -= ticket.own
        ticket.placed, ticket.flowing = False, None
        self.stalled.discard(ticket)
        if self.seats is not None:
            self.seats.leave(ticket)


HOLD_SECONDS = 0.25


class _Hold(Struct, eq=False, gc=False):
    org: OrgAccount
    engine: Engine
    slots: int
    until: float


class Holds:
    def __init__(self) -> None:
        self.slots = 0
        self._all: OrderedDict[_Hold, None] = OrderedDict()  # oldest first
        self._by_org: dict[OrgAccount, dict[_Hold, None]] = defaultdict(dict)

    def add(self, org: OrgAccount, engine: Engine, slots: int, now: float) -> None:
        hold = _Hold(org, engine, slots, now + HOLD_SECONDS)
        self._all[hold] = self._by_org[org][hold] = None
        self.slots += slots
        engine.held += slots

    def use(self, org: OrgAccount, engine: Engine, slots: int) -> None:
        """The organisation has taken reserved slots on this engine."""
        holds = self._by_org[org]
        while holds and slots:
            # The newest, or steady traffic would keep a departed client's slot held for ever.
            hold = next(reversed(holds))
            if engine.held and hold.engine is not engine:
                hold = next((each for each in reversed(holds) if each.engine is engine), hold)
            taken = min(slots, hold.slots)
            self._shrink(hold, taken)
            slots -= taken

    def next_expiry(self) -> float | None:
        return next(iter(self._all)).until if self._all else None

    def expire(self, now: float) -> None:
        while self._all and (hold := next(iter(self._all))).until <= now:
            self._shrink(hold, hold.slots)

    def _shrink(self, hold: _Hold, slots: int) -> None:
        hold.slots -= slots
        hold.engine.held -= slots
        self.slots -= slots
        if not hold.slots:
            del self._all[hold], self._by_org[hold.org][hold]
