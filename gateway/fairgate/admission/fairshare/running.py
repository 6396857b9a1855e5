"""The running requests of a pool, and the reserved slots that have just been freed."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from math import ceil

from msgspec import Struct

from fairgate.admission.fairshare.accounts import Accounts, OrgAccount
from fairgate.admission.fairshare.entry import Entry
from fairgate.admission.fairshare.fleet import Engine, Fleet
from fairgate.admission.fairshare.messages import FIRST_BORROWER_PRIORITY, Grant, PoolPolicy
from fairgate.admission.fairshare.reclaim import Reclaimer

HOLD_SECONDS = 0.25


class Running:
    """Counts what runs: on which engine, and how much of it within a reservation."""

    def __init__(self, accounts: Accounts, fleet: Fleet) -> None:
        self.entries: dict[str, Entry] = {}
        self.load = 0
        self.capacity = 1  # of the engines in service
        self.stalled: set[Entry] = set()
        self.reclaimer: Reclaimer | None = None  # only where the gateway itself reclaims
        self._accounts = accounts
        self._fleet = fleet
        # Oldest first: the requests that are not wholly within the reservation.
        self._borrowing: dict[OrgAccount, OrderedDict[Entry, None]] = defaultdict(OrderedDict)

    def start(self, entry: Entry, now: float) -> Grant:
        self.entries[entry.ask.id] = entry
        entry.waited = now - entry.since
        self._count(entry)
        entry.priority = self._priority(entry)
        return self._place(entry, (), now)

    def adopt(self, entry: Entry, grant: Grant) -> None:
        """Takes in a request that another scheduler granted. It counts from `start_over` on."""
        self.entries[entry.ask.id] = entry
        engine = self._fleet.include(grant.engine, grant.rank)
        entry.engine, entry.priority, entry.waited = engine.key, grant.priority, grant.waited
        entry.placed = True
        engine.load += entry.ask.weight
        if entry.flowing is False:
            self.stalled.add(entry)

    def finish(self, entry: Entry) -> None:
        del self.entries[entry.ask.id]
        self._unplace(entry)
        if entry.counted:
            self._uncount(entry)

    def move(self, entry: Entry, tried: Collection[str], now: float) -> Grant:
        """Sends a request to another engine, if its model still has any."""
        if not entry.ask.engines:
            return self._grant(entry, self._fleet.engines[entry.engine])
        self._unplace(entry)
        if not entry.counted:
            self._count(entry)
            entry.priority = self._priority(entry)
        return self._place(entry, tried, now)

    def answering(self, entry: Entry) -> None:
        entry.answering = True
        if self.reclaimer is not None:
            self.reclaimer.answering(entry)

    def progress(self, entry: Entry, flowing: bool) -> None:
        entry.flowing = flowing
        (self.stalled.discard if flowing else self.stalled.add)(entry)
        if self.reclaimer is not None:
            self.reclaimer.answering(entry)

    def promote(self, org: OrgAccount) -> None:
        """Gives the organisation's free reserved slots to its oldest borrowers."""
        borrowing = self._borrowing[org]
        while borrowing and org.own < org.reserved:
            self._cover(next(iter(borrowing)))

    def follow_service(self) -> list[Entry]:
        """Counts only the requests on engines in service. Returns those whose counting changed.

        What hangs on an engine that is down or gone must not use up a shrunken reservation.
        """
        in_service = {engine.key for engine in self._fleet.in_service()}
        changed = [t for t in self.entries.values() if t.counted != (t.engine in in_service)]
        # Owners first, so that they and not the borrowers get the reservation.
        for entry in sorted(changed, key=lambda each: each.priority >= FIRST_BORROWER_PRIORITY):
            (self._uncount if entry.counted else self._count)(entry)
        return changed

    def start_over(self, policy: PoolPolicy, now: float) -> None:
        """Counts everything anew, after the reservations or the engines have changed."""
        previous, self.reclaimer = self.reclaimer, None
        if policy.cancel_after is not None:
            self.reclaimer = Reclaimer(self._fleet, policy.cancel_after)
        elif policy.evidence_after is not None:
            self.reclaimer = Reclaimer(self._fleet, policy.evidence_after, needs_evidence=True)
        for entry in self.entries.values():
            if entry.counted:
                self._uncount(entry)
        if self.reclaimer is not None:
            self.reclaimer.take_over(self.entries.values(), previous, now)
        self.follow_service()

    def _priority(self, entry: Entry) -> int:
        if entry.own == entry.ask.weight:
            return int(entry.ask.batch)
        rank = 0 if entry.own else self._accounts.rank(entry.org)
        return FIRST_BORROWER_PRIORITY + 10 * rank + entry.ask.batch

    def _count(self, entry: Entry) -> None:
        self._add_load(entry, entry.ask.weight)
        self._cover(entry)

    def _uncount(self, entry: Entry) -> None:
        if entry.own < entry.ask.weight:
            del self._borrowing[entry.org][entry]
        self._add_load(entry, -entry.ask.weight)
        self._add_own(entry, -entry.own)

    def _cover(self, entry: Entry) -> None:
        """Puts as much of the request as fits within its organisation's reservation."""
        org, weight = entry.org, entry.ask.weight
        self._add_own(entry, max(0, min(weight - entry.own, org.reserved - org.own)))
        if entry.own < weight:
            self._borrowing[org][entry] = None
        else:
            self._borrowing[org].pop(entry, None)

    def _add_load(self, entry: Entry, change: int) -> None:
        entry.counted = change > 0
        self.load += change
        org, team, key = entry.path
        org.in_flight += change
        team.in_flight += change
        key.in_flight += change

    def _add_own(self, entry: Entry, change: int) -> None:
        entry.own += change
        entry.org.own += change
        if entry.placed:
            self._fleet.engines[entry.engine].own += change

    def _place(self, entry: Entry, tried: Collection[str], now: float) -> Grant:
        ask, is_owner = entry.ask, entry.priority < FIRST_BORROWER_PRIORITY
        engine = self._fleet.choose(ask, now, owner=is_owner, tried=tried)
        engine.load += ask.weight
        engine.own += entry.own
        entry.engine, entry.placed = engine.key, True
        if self.reclaimer is not None:
            self.reclaimer.enter(entry, now)
        return self._grant(entry, engine)

    def _grant(self, entry: Entry, engine: Engine) -> Grant:
        rank = engine.rank if engine.name in self._fleet.ranks else None
        # Rounded up, or a small owner would have no claim on any one of many engines.
        reserved = ceil(entry.org.reserved * min(engine.slots, self.capacity) / self.capacity)
        return Grant(entry.ask.id, engine.name, entry.priority, entry.waited, rank, reserved)

    def _unplace(self, entry: Entry) -> None:
        engine = self._fleet.engines[entry.engine]
        engine.load -= entry.ask.weight
        engine.own -= entry.own
        entry.placed, entry.flowing = False, None
        self.stalled.discard(entry)
        if self.reclaimer is not None:
            self.reclaimer.leave(entry)


class _Hold(Struct, eq=False, gc=False):
    org: OrgAccount
    engine: Engine
    slots: int
    until: float


class Holds:
    """Reserved slots that have just been freed, and are kept from borrowers for a moment.

    An agent leaves a few milliseconds between one call and the next. Lending its slot in that gap
    would mean reclaiming it at once.
    """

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
        """Ends holds of an organisation that has taken reserved slots on this engine."""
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
