"""Admission for a replica, with the rules and the errors of admission/local.py.

A request costs one round trip to Valkey if its key has rate limits, and one exchange with its
pool's holder. Its budgets are held during that exchange, and let go again if it must queue.
"""

import asyncio
from collections.abc import Mapping
from time import time
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from fairgate.admission import local
from fairgate.admission.leases import Claim, Lease, Permit
from fairgate.admission.refusals import no_upstream, refusal_error
from fairgate.budgets.keeper import BudgetKeeper
from fairgate.budgets.meter import Meter
from fairgate.fairshare.messages import Ask, Refusal
from fairgate.replicas.grants import SharedGrants
from fairgate.replicas.holds import Amounts, SharedHolds
from fairgate.replicas.lease import SharedLease
from fairgate.replicas.limits import SharedLimits
from fairgate.replicas.link import Link
from fairgate.replicas.messages import Queued
from fairgate.replicas.pool import SharedPool

REPORT_SECONDS = 0.1


class SharedAdmission(SharedGrants):
    def __init__(self, link: Link, budgets: BudgetKeeper) -> None:
        super().__init__(link)
        self.budgets = budgets
        self.limits = SharedLimits(link)
        self.holds = SharedHolds(link, budgets)
        self.lines: WeakKeyDictionary[Meter, local.Line] = WeakKeyDictionary()

    async def enter(self, claim: Claim) -> Permit:
        if claim.rates is None:
            return _SharedPermit(self, claim, {})
        headers = await self.limits.take(claim.key, claim.rates, claim.prompt_estimate)
        return _SharedPermit(self, claim, headers)

    async def run(self) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            self.holds.report()
            for pool in self.shared.values():
                pool.report()

    def close(self) -> None:
        self.holds.report()
        for pool in self.shared.values():
            pool.close()


class _SharedPermit:
    def __init__(self, admission: SharedAdmission, claim: Claim, headers: dict[str, str]) -> None:
        self.headers: Mapping[str, str] = headers
        self._admission = admission
        self._claim = claim
        self._held: Amounts = {}
        self._queued = False

    async def acquire(self, pool: str | None, ask: Ask) -> Lease:
        patience = local.HELD_WAIT_SECONDS
        got: Lease | Meter
        try:
            while True:
                self._drop_holds()  # nothing is held while a request waits
                self._admission.holds.require_unspent(self._meters())
                if pool is not None:
                    got = await self._take_slot(self._admission.shared[pool], ask)
                else:
                    got = await self._hold() or await self._admission.unpooled.grant(None, ask)
                if not isinstance(got, Meter):
                    return got
                line = self._admission.lines.setdefault(got, local.Line())
                patience -= await line.wait(got, patience, ask.size, self._blocked)
                ask = replace(ask, resumed=self._queued or ask.resumed)
        except BaseException:
            self._drop_holds()
            raise

    def redirect(self, claim: Claim) -> None:
        self._drop_holds()
        self._claim = self._claim.redirected(claim)
        self._queued = False

    def settle(self, tokens: int, cost: int) -> None:
        admission, claim = self._admission, self._claim
        if claim.rates is not None:
            admission.limits.settle(claim.key, tokens - claim.prompt_estimate)
        held, self._held = self._held, {}
        amounts = {meter: meter.amount(tokens, cost) for meter in self._meters()}
        admission.holds.settle(held, {meter: each for meter, each in amounts.items() if each})

    async def _take_slot(self, pool: SharedPool, ask: Ask) -> SharedLease | Meter:
        """Or a budget whose room is all held."""
        if not pool.view.routes.get(ask.model):
            raise no_upstream()
        lease = pool.ask(ask)
        try:
            if not (blocker := await self._hold()):
                while lease.answer is None:
                    await lease.news()
                if isinstance(lease.answer, Queued):
                    self._queued = True
                    self._drop_holds()
                    while isinstance(lease.answer, Queued):
                        await lease.news()
                    if not isinstance(lease.answer, Refusal):
                        blocker = await self._hold()
            if blocker:
                lease.release(0)
                return blocker
            if isinstance(lease.answer, Refusal):
                raise refusal_error(lease.answer, ask, pool.view.policy)
            if lease.grant.engine not in pool.view.routes.get(ask.model, ()):
                await lease.move([lease.grant.engine])  # it left while the grant was on its way
        except BaseException:
            lease.release(0)
            raise
        return lease

    def _meters(self) -> list[Meter]:
        claim = self._claim
        return self._admission.budgets.book.over(claim.scopes, claim.model, claim.unit, time())

    async def _hold(self) -> Meter | None:
        claim = self._claim
        amounts = {m: m.amount(claim.hold_tokens, claim.hold_cost) for m in self._meters()}
        if amounts and (blocker := await self._admission.holds.hold(amounts)):
            return blocker
        self._held = amounts
        return None

    async def _blocked(self) -> bool:
        nothing = dict.fromkeys(self._meters(), 0)
        return bool(nothing and await self._admission.holds.hold(nothing))

    def _drop_holds(self) -> None:
        held, self._held = self._held, {}
        self._admission.holds.settle(held, {})
