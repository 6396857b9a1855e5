"""One pool's scheduler. The server, the simulator and the tests all drive this one.

1. A request that fits in its organisation's free reservation runs at once, at priority 0
   (batch: 1).
2. Any other borrows. It waits until the pool has a slot that is neither in use nor held, then
   runs at 10 + 10 x rank (batch: + 1).
3. A request of several sequences that only partly fits takes what is left of the reservation and
   runs at once, but at 10: the part that it borrows must never delay another owner. If it passes
   waiters, the next such request queues until the idle reservation has made up for that part.
4. A freed reserved slot goes to the organisation's oldest borrower in flight, else to one of its
   waiters, else it is held for a moment.
5. Capacity and reservations follow the healthy engines.
6. Borrowers are cancelled for an owner only as the policy says; see `Seats`.

Every method takes the time, and returns the decisions that the event caused, for any request.
Call `tick` at `next_deadline`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from math import ceil, inf

from msgspec.structs import replace

from fairgate.admission.fairshare.accounts import (
    Accounts,
    OrgAccount,
    Path,
    apportion,
    deal,
    deal_reservations,
)
from fairgate.admission.fairshare.fleet import Fleet
from fairgate.admission.fairshare.messages import (
    AdoptedRequest,
    Ask,
    Decision,
    Grant,
    OrgState,
    PoolPolicy,
    PoolState,
    Reading,
    Reclaim,
    Refusal,
)
from fairgate.admission.fairshare.running import Holds, Running
from fairgate.admission.fairshare.ticket import Entry
from fairgate.admission.fairshare.waiting import WaitingLine

MAX_RETRY_AFTER = 60
READING_LIFE_SECONDS = 30.0


class Scheduler:
    def __init__(self, policy: PoolPolicy) -> None:
        self._accounts = Accounts(policy.half_life)
        self._fleet = Fleet({}, None)
        self._floor = Running(self._accounts, self._fleet)
        self._line = WaitingLine()
        self._holds = Holds()
        self._readings: dict[str, tuple[float, Reading]] = {}  # by engine, with its time
        self._overdrawn: dict[OrgAccount, None] = {}
        self.configure(policy, {}, (), 0.0)

    def configure(
        self,
        policy: PoolPolicy,
        routes: Mapping[str, tuple[str, ...]],
        down: Collection[str],
        now: float,
        gone: Iterable[str] = (),
        found: Iterable[AdoptedRequest] = (),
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
        self._readings = {n: each for n, each in self._readings.items() if n in policy.engines}
        self._apportion()
        waiters = sorted((*self._line.tickets.values(), *joining), key=lambda each: each.since)
        for ticket in (*self._floor.running.values(), *waiters):
            ticket.ask = replace(ticket.ask, engines=routes.get(ticket.ask.model, ()))
        self._floor.start_over(policy, now)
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
        ticket = Entry(ask, path, path[0], now)
        if self._claims_reservation(ticket, now):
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
        return self._refill_overdrawn(now)

    def charge(self, org: str, team: str, key: str, used: float, now: float) -> None:
        path = self._accounts.path(org, team, key)
        for account in path:
            account.charge(used, now)
        self._reorder(path)

    def answering(self, ask: Ask) -> None:
        """The request's client has received content."""
        if ticket := self._floor.running.get(ask.id):
            self._floor.answering(ticket)

    def progress(self, ask: Ask, *, flowing: bool) -> None:
        """The request's stream has begun to bring tokens, has stopped, or goes on."""
        if ticket := self._floor.running.get(ask.id):
            self._floor.progress(ticket, flowing)

    def observe(self, engine: str, reading: Reading, now: float) -> list[Decision]:
        """Takes in an engine's reading. It may show new ranks, or an owner that is stuck."""
        fleet, policy = self._fleet, self.policy
        if engine not in policy.engines:
            return []
        self._readings[engine] = now, reading
        decisions: list[Decision] = []
        if reading.ranks != fleet.ranks.get(engine, 1):
            fleet.ranks[engine] = reading.ranks
            fleet.ranks = {name: ranks for name, ranks in fleet.ranks.items() if ranks > 1}
            self._holds.expire(inf)
            fleet.resize(policy.engines, policy.capacity, policy.part[1])
            self._floor.start_over(policy, now)
            for ticket in self._floor.running.values():
                self._reorder(ticket.path)
            decisions += self._fill(now)
        if (seats := self._floor.seats) is None or reading.has_rules or reading.failed:
            return decisions
        for rank in fleet.ranks_of(engine):
            gauges = reading.gauges[rank.rank] if reading.gauges else None
            for owner in seats.proven_stuck(rank, gauges, now):
                while victim := seats.victim_for(owner):
                    decisions += [Reclaim(victim.ask.id), *self._finish(victim, now)]
            rank.preemptions = gauges.preemptions if gauges else None
        return decisions + self._lend(now)

    def load_on(self, engine: str) -> tuple[int, int]:
        """The sequences on an engine, and how many of them are borrowed."""
        ranks = self._fleet.ranks_of(engine) if engine in self.policy.engines else []
        load = sum(rank.load for rank in ranks)
        return load, load - sum(rank.own for rank in ranks)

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
        return decisions + self._refill_overdrawn(now)

    def next_deadline(self) -> float | None:
        grace = self._floor.seats.next_deadline() if self._floor.seats else None
        if not self._line.tickets:
            return grace
        deadlines = [grace, self._expiry(), self._holds.next_expiry()]
        deadlines += (org.overdrawn_until for org in self._overdrawn)
        return min(each for each in deadlines if each is not None)

    def state(self, now: float) -> PoolState:
        line = self._line
        orgs = self._accounts.states(line.by_org, now)
        self._add_readings(orgs, now)
        return PoolState(
            self.policy.name, self._capacity, self._floor.load, len(line.tickets), line.size, orgs
        )

    def _add_readings(self, orgs: list[OrgState], now: float) -> None:
        """Fills in what only the engines know: who is paused, and who has their time and blocks."""
        reports = {
            name: (sum(rank.size for rank in self._fleet.ranks_of(name)), reading.orgs)
            for name, (at, reading) in self._readings.items()
            if reading.has_rules and now < at + READING_LIFE_SECONDS
        }
        stalled: Counter[str] = Counter()
        for ticket in self._floor.stalled:
            if self._fleet.engines[ticket.engine].name not in reports:
                stalled[ticket.org.name] += ticket.ask.weight * ticket.borrows
        size = sum(size for size, _ in reports.values())
        seconds = sum(use.step_seconds for _, uses in reports.values() for use in uses.values())
        for org in orgs:
            own = [(part, uses[org.org]) for part, uses in reports.values() if org.org in uses]
            org.paused = min(stalled[org.org] + sum(use.paused for _, use in own), org.inflight)
            if reports:
                org.step_time_part = sum(use.step_seconds for _, use in own) / (seconds or 1)
                org.kv_part = sum(part * use.kv_part for part, use in own) / size

    def _exchange(
        self, gone: Iterable[str], found: Iterable[AdoptedRequest], now: float
    ) -> list[Entry]:
        """Returns those of the found that wait."""
        for request in gone:
            if ticket := self._line.tickets.get(request):
                self._line.remove(ticket)
            elif ticket := self._floor.running.get(request):
                self._floor.finish(ticket)
        waiters = []
        for each in sorted(found, key=lambda each: -each.age):
            path = self._accounts.path(each.ask.org, each.ask.team, each.ask.key)
            ticket = Entry(each.ask, path, path[0], now - each.age, answering=each.answering)
            ticket.flowing = each.flowing
            if each.grant is None:
                waiters.append(ticket)
            else:
                self._floor.adopt(ticket, each.grant)
        return waiters

    def _apportion(self) -> None:
        whole, part = min(self._fleet.capacity(), self.policy.most_at_once), self.policy.part
        self._capacity = self._floor.capacity = max(1, deal(whole, part))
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
        return grants + self._refill_overdrawn(now)

    def _refill_overdrawn(self, now: float) -> list[Decision]:
        """Their first waiter may have changed, or their wait be over."""
        grants = [grant for org in self._overdrawn for grant in self._refill(org, now)]
        self._overdrawn = {org: None for org in self._overdrawn if org.overdrawn_until > now}
        return grants

    def _claims_reservation(self, ticket: Entry, now: float) -> bool:
        """Whether it starts at once on its organisation's free reserved slots (rules 1 and 3)."""
        org = ticket.org
        if (free := org.reserved - org.own) >= ticket.ask.weight or free <= 0:
            return free > 0
        if len(self._line.tickets) == self._line.by_org.get(org, 0):
            return True  # it passes nobody else
        if now >= org.overdrawn_until:
            ticket.jumped_at = now
        return ticket.jumped_at is not None

    def _refill(self, org: OrgAccount, now: float) -> list[Decision]:
        """Gives an organisation's free reserved slots to its borrowers, then to its waiters."""
        self._floor.promote(org)
        grants: list[Decision] = []
        while org.own < org.reserved and self._line.by_org.get(org):
            if not self._claims_reservation(self._line.first_of(org), now):
                break
            grants.append(self._start(self._line.take(org), now))
        return grants

    def _shed(self, now: float) -> list[Decision]:
        line, policy = self._line, self.policy
        refusals: list[Decision] = []
        while len(line.tickets) > policy.max_waiting or line.size > policy.max_waiting_bytes:
            ticket = line.most_dispensable(by_bytes=line.size > policy.max_waiting_bytes)
            refusals.append(Refusal(ticket.ask.id, "queue_full", self._retry_after(now)))
            line.remove(ticket)
        return refusals + self._refill_overdrawn(now)

    def _expiry(self) -> float:
        return self._line.oldest().since + self.policy.max_wait

    def _retry_after(self, now: float) -> int:
        # How long the line has taken so far is the best guess of how long it will.
        return min(max(ceil(now - self._line.oldest().since), 1), MAX_RETRY_AFTER)

    def _start(self, ticket: Entry, now: float) -> Grant:
        grant = self._floor.start(ticket, now)
        self._reorder(ticket.path)
        self._holds.use(ticket.org, self._fleet.engines[ticket.engine], ticket.own)
        return grant

    def _finish(self, ticket: Entry, now: float) -> list[Decision]:
        org, freed = ticket.org, ticket.own
        if ticket.jumped_at is not None and org.reserved:
            slot_seconds = (ticket.ask.weight - freed) * (now - ticket.jumped_at)
            org.overdrawn_until = max(org.overdrawn_until, now) + slot_seconds / org.reserved
            self._overdrawn[org] = None
        self._floor.finish(ticket)
        self._reorder(ticket.path)
        grants = self._refill(org, now) if freed else []
        if (spare := min(freed, org.reserved - org.own)) > 0 and not self._line.by_org.get(org):
            self._holds.add(org, self._fleet.engines[ticket.engine], spare, now)
        return grants
