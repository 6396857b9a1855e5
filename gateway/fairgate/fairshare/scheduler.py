"""One pool's priorities.

A request is within share while its organisation has fewer within-share requests in flight than
its reservation, and runs at 0 (batch: 1). Otherwise it borrows, at 10 + 10 x rank (batch: + 1),
where rank 0 is the organisation that has used least for its share.
"""

from collections.abc import Mapping
from decimal import Decimal
from math import inf

from fairgate.fairshare.decay import DecayedUsage
from fairgate.fairshare.messages import Ask, Grant, OrgState, PoolState
from fairgate.fairshare.reservations import apportion

MAX_RANK = 9
TINY_SHARE = 1e-6


class _Org:
    def __init__(self, share: Decimal, reserved: int, half_life: float) -> None:
        self.share = float(share)
        self.reserved = reserved
        self.usage = DecayedUsage(half_life)
        self.within = 0
        self.borrowing = 0

    def served(self, now: float) -> float:
        return self.usage.value(now) / (self.share or TINY_SHARE)


class Scheduler:
    def __init__(
        self, name: str, capacity: int, shares: Mapping[str, Decimal], half_life: float
    ) -> None:
        self._name = name
        self._capacity = capacity
        self._half_life = half_life
        reserved = apportion(capacity, shares)
        self._orgs = {org: _Org(share, reserved[org], half_life) for org, share in shares.items()}
        self._running: dict[str, tuple[_Org, bool]] = {}

    def arrive(self, ask: Ask, now: float) -> Grant:
        org = self._org(ask.org)
        borrowed = org.within >= org.reserved
        self._running[ask.id] = org, borrowed
        if borrowed:
            org.borrowing += 1
            return Grant(ask.id, 10 + 10 * self._rank(org, now) + ask.batch, True)
        org.within += 1
        return Grant(ask.id, int(ask.batch), False)

    def leave(self, request_id: str, used: float, now: float) -> None:
        org, borrowed = self._running.pop(request_id)
        org.borrowing -= borrowed
        org.within -= not borrowed
        org.usage.add(used, now)

    def restore(self, org: str, team: str, key: str, used: float, now: float) -> None:
        self._org(org).usage.add(used, now)

    def state(self, now: float) -> PoolState:
        usage = sum(org.usage.value(now) for org in self._orgs.values())
        shares = sum(org.share or TINY_SHARE for org in self._orgs.values())
        orgs = []
        for name, org in self._orgs.items():
            level = usage / shares / served if (served := org.served(now)) else inf
            orgs.append(
                OrgState(
                    org=name,
                    share=org.share,
                    reserved=org.reserved,
                    inflight=org.within + org.borrowing,
                    borrowing=org.borrowing,
                    usage=org.usage.value(now),
                    level_fairshare=None if level == inf else level,
                    rank=self._rank(org, now),
                )
            )
        return PoolState(self._name, self._capacity, sum(org.inflight for org in orgs), orgs)

    def _org(self, name: str) -> _Org:
        if name not in self._orgs:
            self._orgs[name] = _Org(Decimal(0), 0, self._half_life)
        return self._orgs[name]

    def _rank(self, org: _Org, now: float) -> int:
        own = org.served(now)
        levels = {other.served(now) for other in self._orgs.values()}
        return min(sum(level < own for level in levels), MAX_RANK)
