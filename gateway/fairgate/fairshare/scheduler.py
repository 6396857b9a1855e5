"""One pool's scheduler. The server, the simulator and the tests all drive this one.

1. A request that fits in its organisation's free reservation runs at once, at priority 0
   (batch: 1).
2. Any other borrows. It waits until the pool has a slot that is neither in use nor held, then
   runs at 10 + 10 x rank (batch: + 1).
3. A request of several sequences that only partly fits takes what is left of the reservation and
   runs at once, but at 10: the part that it borrows must never delay another owner.
4. A freed reserved slot goes to the organisation's oldest borrower in flight, else to one of its
   waiters, else it is held for a moment.
5. Capacity and reservations follow the healthy engines.

Every method takes the time, and returns the decisions that the event caused, for any request.
Call `tick` at `next_deadline`.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from math import ceil, inf

from fairgate.fairshare.accounts import Accounts, Org
from fairgate.fairshare.fleet import Fleet
from fairgate.fairshare.holds import Holds
from fairgate.fairshare.line import WaitingLine
from fairgate.fairshare.messages import (
    FIRST_BORROWER_PRIORITY,
    Ask,
    Decision,
    Grant,
    OrgState,
    Policy,
    PoolState,
    Reclaim,
    Refusal,
)
from fairgate.fairshare.reservations import apportion
from fairgate.fairshare.seats import Seats
from fairgate.fairshare.ticket import Ticket

MAX_RETRY_AFTER = 60


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._accounts = Accounts(policy)
        self._fleet = Fleet(policy.engines, policy.capacity)
        self._line = WaitingLine()
        self._holds = Holds()
        grace = policy.cancel_after
        self._seats = None if grace is None else Seats(self._fleet, grace)
        self._running: dict[str, Ticket] = {}
        # Oldest first: the running requests that are not wholly within the reservation.
        self._borrowing: dict[Org, OrderedDict[Ticket, None]] = defaultdict(OrderedDict)
        self._load = 0
        self._apportion()

    def arrive(self, ask: Ask, now: float) -> list[Decision]:
        if ask.weight > self.policy.capacity:
            return [Refusal(ask.id, "too_large", 0)]
        ticket = Ticket(ask, self._accounts.path(ask.org, ask.team, ask.key), now)
        if ticket.org.own < ticket.org.reserved:
            return [self._start(ticket, now)]
        if not self._line.tickets and self._can_lend(now):
            return [self._start(ticket, now)]
        self._line.add(ticket)
        return self._lend(now) + self._shed(now)

    def leave(self, ask: Ask, used: float, now: float) -> list[Decision]:
        """The request is over, wherever it stood. `used` counts toward its accounts' usage."""
        if used:
            self.charge(ask.org, ask.team, ask.key, used, now)
        if ticket := self._line.tickets.get(ask.id):
            self._line.remove(ticket)
        elif ticket := self._running.get(ask.id):
            return self._finish(ticket, now) + self._lend(now)
        return []

    def charge(self, org: str, team: str, key: str, used: float, now: float) -> None:
        path = self._accounts.path(org, team, key)
        for account in path:
            account.charge(used, now)
        if self._line.tickets:
            self._line.reorder(path)

    def answering(self, ask: Ask) -> None:
        """The request's client has received content."""
        if self._seats is not None and (ticket := self._running.get(ask.id)):
            self._seats.answering(ticket)

    def move(self, ask: Ask, tried: Collection[str], now: float) -> Grant:
        """Another engine for a running request whose attempt has failed."""
        ticket = self._running[ask.id]
        self._unplace(ticket)
        if not ticket.counted:
            self._count(ticket)
            ticket.priority = self._priority(ticket)
        return self._place(ticket, now, tried)

    def cool(self, engine: str, until: float) -> None:
        if engine in self._fleet.engines:
            self._fleet.engines[engine].cooling_until = until

    def set_health(self, engine: str, healthy: bool, now: float) -> list[Decision]:
        if engine not in self._fleet.engines:
            return []
        self._fleet.set_health(engine, healthy)
        self._apportion()
        self._holds.expire(inf)
        # What hangs on a dead engine must not use up what is left of a reservation.
        in_service = {each.name for each in self._fleet.in_service()}
        for ticket in self._running.values():
            if ticket.counted != (ticket.engine in in_service):
                own = ticket.own
                (self._uncount if ticket.counted else self._count)(ticket)
                self._fleet.engines[ticket.engine].own += ticket.own - own
        orgs = self._accounts.orgs.values()
        return [grant for org in orgs for grant in self._refill(org, now)] + self._lend(now)

    def tick(self, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        while self._seats is not None and (victim := self._seats.victim(now)):
            decisions += [Reclaim(victim.ask.id), *self._finish(victim, now)]
        decisions += self._lend(now)
        while self._line.tickets and self._expiry() <= now:
            ticket = self._line.oldest()
            decisions.append(Refusal(ticket.ask.id, "queue_timeout", self._retry_after(now)))
            self._line.remove(ticket)
        return decisions

    def next_deadline(self) -> float | None:
        deadlines = [self._seats.next_deadline()] if self._seats else []
        if self._line.tickets:
            deadlines += [self._expiry(), self._holds.next_expiry()]
        return min((each for each in deadlines if each is not None), default=None)

    def state(self, now: float) -> PoolState:
        orgs = [
            OrgState(
                org=org.name,
                share=float(org.stated_share),
                reserved=org.reserved,
                inflight=org.in_flight,
                borrowing=org.in_flight - org.own,
                queued=self._line.by_org.get(org, 0),
                usage=org.usage(now),
                level_fairshare=self._accounts.level_fairshare(org, now),
                rank=self._accounts.rank(org),
            )
            for org in self._accounts.orgs.values()
        ]
        line = self._line
        return PoolState(
            self.policy.name, self._capacity, self._load, len(line.tickets), line.size, orgs
        )

    def _apportion(self) -> None:
        self._capacity = self._fleet.capacity()
        for name, slots in apportion(self._capacity, self.policy.shares).items():
            self._accounts.orgs[name].reserved = slots

    def _can_lend(self, now: float) -> bool:
        self._holds.expire(now)
        return self._load + self._holds.slots < self._capacity * self.policy.overcommit

    def _lend(self, now: float) -> list[Decision]:
        grants: list[Decision] = []
        while self._line.tickets and self._can_lend(now):
            grants.append(self._start(self._line.take(), now))
        return grants

    def _refill(self, org: Org, now: float) -> list[Decision]:
        """Gives an organisation's free reserved slots to its borrowers, then to its waiters."""
        borrowing = self._borrowing[org]
        while borrowing and org.own < org.reserved:
            ticket = next(iter(borrowing))
            self._fleet.engines[ticket.engine].own += self._cover(ticket)
        grants: list[Decision] = []
        while org.own < org.reserved and self._line.by_org.get(org):
            grants.append(self._start(self._line.take(org), now))
        return grants

    def _shed(self, now: float) -> list[Decision]:
        line, policy = self._line, self.policy
        refusals: list[Decision] = []
        while len(line.tickets) > policy.max_waiting or line.size > policy.max_waiting_bytes:
            ticket = line.most_dispensable(by_bytes=line.size > policy.max_waiting_bytes)
            refusals.append(Refusal(ticket.ask.id, "queue_full", self._retry_after(now)))
            line.remove(ticket)
        return refusals

    def _expiry(self) -> float:
        return self._line.oldest().since + self.policy.max_wait

    def _retry_after(self, now: float) -> int:
        # How long the line has taken so far is the best guess of how long it will.
        return min(max(ceil(now - self._line.oldest().since), 1), MAX_RETRY_AFTER)

    def _start(self, ticket: Ticket, now: float) -> Grant:
        self._running[ticket.ask.id] = ticket
        self._count(ticket)
        ticket.waited = now - ticket.since
        ticket.priority = self._priority(ticket)
        grant = self._place(ticket, now, ())
        self._holds.use(ticket.org, self._fleet.engines[ticket.engine], ticket.own)
        return grant

    def _finish(self, ticket: Ticket, now: float) -> list[Decision]:
        org, freed = ticket.org, ticket.own
        del self._running[ticket.ask.id]
        self._unplace(ticket)
        if ticket.counted:
            self._uncount(ticket)
        grants = self._refill(org, now) if freed else []
        if (spare := min(freed, org.reserved - org.own)) > 0:
            self._holds.add(org, self._fleet.engines[ticket.engine], spare, now)
        return grants

    def _priority(self, ticket: Ticket) -> int:
        if ticket.own == ticket.ask.weight:
            return int(ticket.ask.batch)
        rank = 0 if ticket.own else self._accounts.rank(ticket.org)
        return FIRST_BORROWER_PRIORITY + 10 * rank + ticket.ask.batch

    def _count(self, ticket: Ticket) -> None:
        self._add_load(ticket, ticket.ask.weight)
        self._cover(ticket)

    def _uncount(self, ticket: Ticket) -> None:
        self._add_load(ticket, -ticket.ask.weight)
        self._borrowing[ticket.org].pop(ticket, None)
        ticket.org.own -= ticket.own
        ticket.own = 0

    def _add_load(self, ticket: Ticket, change: int) -> None:
        ticket.counted = change > 0
        self._load += change
        for account in ticket.path:
            account.in_flight += change
        if self._line.tickets:
            self._line.reorder(ticket.path)

    def _cover(self, ticket: Ticket) -> int:
        """Puts as much of it as fits within the reservation, and returns how much that was."""
        org = ticket.org
        slots = max(0, min(ticket.ask.weight - ticket.own, org.reserved - org.own))
        ticket.own += slots
        org.own += slots
        if ticket.own < ticket.ask.weight:
            self._borrowing[org][ticket] = None
        else:
            self._borrowing[org].pop(ticket, None)
        return slots

    def _place(self, ticket: Ticket, now: float, tried: Collection[str]) -> Grant:
        ask, is_owner = ticket.ask, ticket.priority < FIRST_BORROWER_PRIORITY
        engine = self._fleet.choose(ask, now, owner=is_owner, tried=tried)
        engine.load += ask.weight
        engine.own += ticket.own
        ticket.engine = engine.name
        if self._seats is not None:
            self._seats.enter(ticket, now)
        return Grant(ask.id, engine.name, ticket.priority, ticket.waited)

    def _unplace(self, ticket: Ticket) -> None:
        engine = self._fleet.engines[ticket.engine]
        engine.load -= ticket.ask.weight
        engine.own -= ticket.own
        if self._seats is not None:
            self._seats.leave(ticket)
