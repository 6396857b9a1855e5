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

from collections.abc import Collection, Iterable, Mapping
from math import ceil, inf

from msgspec.structs import replace

from fairgate.fairshare.accounts import Accounts, Org, Path
from fairgate.fairshare.fleet import Fleet
from fairgate.fairshare.floor import Floor
from fairgate.fairshare.holds import Holds
from fairgate.fairshare.line import WaitingLine
from fairgate.fairshare.messages import (
    Ask,
    Decision,
    Grant,
    Policy,
    PoolState,
    Reclaim,
    Refusal,
    Standing,
)
from fairgate.fairshare.reservations import apportion, deal, deal_reservations
from fairgate.fairshare.ticket import Ticket

MAX_RETRY_AFTER = 60


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        self._accounts = Accounts(policy.half_life)
        self._fleet = Fleet({}, None)
        self._floor = Floor(self._accounts, self._fleet)
        self._line = WaitingLine()
        self._holds = Holds()
        self.configure(policy, {}, (), 0.0)

    def configure(
        self,
        policy: Policy,
        routes: Mapping[str, tuple[str, ...]],
        down: Collection[str],
        now: float,
        gone: Iterable[str] = (),
        found: Iterable[Standing] = (),
    ) -> list[Decision]:
        """New shares, bounds or engines. `routes` gives each model's engines.

        The requests that are `gone` make way for those `found`, before anything is granted.
        """
        self.policy = policy
        joining = self._exchange(gone, found, now)
        self._holds.expire(inf)
        self._accounts.set_shares(policy)
        self._fleet.resize(policy.engines, policy.capacity, policy.part[1])
        for name in policy.engines:
            self._fleet.set_health(name, name not in down)
        self._apportion()
        waiters = sorted((*self._line.tickets.values(), *joining), key=lambda each: each.since)
        for ticket in (*self._floor.running.values(), *waiters):
            ticket.ask = replace(ticket.ask, engines=routes.get(ticket.ask.model, ()))
        self._floor.start_over(policy.cancel_after, now)
        self._line = WaitingLine()
        decisions: list[Decision] = []
        for ticket in waiters:
            if ticket.ask.engines:
                self._line.add(ticket)
            else:
                decisions.append(Refusal(ticket.ask.id, "no_engine", 0))
        return decisions + self._fill(now) + self._shed(now)

    def arrive(self, ask: Ask, now: float) -> list[Decision]:
        if ask.weight > self.policy.most_at_once:
            return [Refusal(ask.id, "too_large", 0)]
        path = self._accounts.path(ask.org, ask.team, ask.key)
        ticket = Ticket(ask, path, path[0], now)
        if ticket.org.own < ticket.org.reserved:
            return [self._start(ticket, now)]
        if not self._line.tickets and self._can_lend(now):
            return [self._start(ticket, now)]
        self._line.add(ticket)
        return self._lend(now) + self._shed(now)

    def leave(self, ask: Ask, used: float, now: float) -> list[Decision]:
        """The request is over, wherever it stood. `used` counts toward its accounts' usage."""
        if ticket := self._floor.running.get(ask.id):
            for account in ticket.path if used else ():
                account.charge(used, now)
            grants = self._finish(ticket, now)
            return grants + self._lend(now) if self._line.tickets else grants
        if used:
            self.charge(ask.org, ask.team, ask.key, used, now)
        if ticket := self._line.tickets.get(ask.id):
            self._line.remove(ticket)
        return []

    def charge(self, org: str, team: str, key: str, used: float, now: float) -> None:
        path = self._accounts.path(org, team, key)
        for account in path:
            account.charge(used, now)
        self._reorder(path)

    def answering(self, ask: Ask) -> None:
        """The request's client has received content."""
        if ticket := self._floor.running.get(ask.id):
            self._floor.answering(ticket)

    def move(self, ask: Ask, tried: Collection[str], now: float) -> Grant:
        """Another engine for a running request whose attempt has failed."""
        ticket = self._floor.running[ask.id]
        grant = self._floor.move(ticket, tried, now)
        self._reorder(ticket.path)
        return grant

    def cool(self, engine: str, until: float) -> None:
        self._fleet.cool(engine, until)

    def set_health(self, engine: str, healthy: bool, now: float) -> list[Decision]:
        if engine not in self._fleet.engines:
            return []
        self._fleet.set_health(engine, healthy)
        self._apportion()
        self._holds.expire(inf)
        for ticket in self._floor.follow_service():
            self._reorder(ticket.path)
        return self._fill(now)

    def tick(self, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        while self._floor.seats is not None and (victim := self._floor.seats.victim(now)):
            decisions += [Reclaim(victim.ask.id), *self._finish(victim, now)]
        decisions += self._lend(now)
        while self._line.tickets and self._expiry() <= now:
            ticket = self._line.oldest()
            decisions.append(Refusal(ticket.ask.id, "queue_timeout", self._retry_after(now)))
            self._line.remove(ticket)
        return decisions

    def next_deadline(self) -> float | None:
        if not (self._floor.seats or self._line.tickets):
            return None
        deadlines = [self._floor.seats.next_deadline()] if self._floor.seats else []
        if self._line.tickets:
            deadlines += [self._expiry(), self._holds.next_expiry()]
        return min((each for each in deadlines if each is not None), default=None)

    def state(self, now: float) -> PoolState:
        line = self._line
        orgs = self._accounts.states(line.by_org, now)
        return PoolState(
            self.policy.name, self._capacity, self._floor.load, len(line.tickets), line.size, orgs
        )

    def _exchange(self, gone: Iterable[str], found: Iterable[Standing], now: float) -> list[Ticket]:
        """Returns those of the found that wait."""
        for request in gone:
            if ticket := self._line.tickets.get(request):
                self._line.remove(ticket)
            elif ticket := self._floor.running.get(request):
                self._floor.finish(ticket)
        waiters = []
        for each in sorted(found, key=lambda each: -each.age):
            path = self._accounts.path(each.ask.org, each.ask.team, each.ask.key)
            ticket = Ticket(each.ask, path, path[0], now - each.age, answering=each.answering)
            if each.grant is None:
                waiters.append(ticket)
            else:
                self._floor.adopt(ticket, each.grant)
        return waiters

    def _apportion(self) -> None:
        whole, part = min(self._fleet.capacity(), self.policy.most_at_once), self.policy.part
        self._capacity = max(1, deal(whole, part))
        reserved = deal_reservations(apportion(whole, self.policy.shares), part)
        for name, org in self._accounts.orgs.items():
            org.reserved = reserved.get(name, 0)

    def _reorder(self, path: Path) -> None:
        if self._line.tickets:
            self._line.reorder(path)

    def _fill(self, now: float) -> list[Decision]:
        orgs = self._accounts.orgs.values()
        return [grant for org in orgs for grant in self._refill(org, now)] + self._lend(now)

    def _can_lend(self, now: float) -> bool:
        self._holds.expire(now)
        return self._floor.load + self._holds.slots < self._capacity * self.policy.overcommit

    def _lend(self, now: float) -> list[Decision]:
        grants: list[Decision] = []
        while self._line.tickets and self._can_lend(now):
            grants.append(self._start(self._line.take(), now))
        return grants

    def _refill(self, org: Org, now: float) -> list[Decision]:
        """Gives an organisation's free reserved slots to its borrowers, then to its waiters."""
        self._floor.promote(org)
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
        grant = self._floor.start(ticket, now)
        self._reorder(ticket.path)
        self._holds.use(ticket.org, self._fleet.engines[ticket.engine], ticket.own)
        return grant

    def _finish(self, ticket: Ticket, now: float) -> list[Decision]:
        org, freed = ticket.org, ticket.own
        self._floor.finish(ticket)
        self._reorder(ticket.path)
        grants = self._refill(org, now) if freed else []
        if (spare := min(freed, org.reserved - org.own)) > 0:
            self._holds.add(org, self._fleet.engines[ticket.engine], spare, now)
        return grants
