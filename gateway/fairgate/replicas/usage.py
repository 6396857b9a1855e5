"""A replica's copy of a pool's fair-share usage. Time is an argument.

No copy is ever above the truth, so two are merged by taking the larger, any number of times.
"""

from collections.abc import Iterable

from fairgate.fairshare.accounts import Account
from fairgate.replicas.messages import Used

Who = tuple[str, str, str]  # organisation, team, key


class Usage:
    def __init__(self, half_life: float) -> None:
        self._half_life = half_life
        self._accounts: dict[Who, Account] = {}

    def add(self, who: Who, amount: float, now: float) -> None:
        if who not in self._accounts:
            self._accounts[who] = Account(1, self._half_life)
        self._accounts[who].charge(amount, now)

    def merge(self, rows: Iterable[Used], now: float) -> list[Used]:
        """Returns what that added."""
        added = []
        for org, team, key, amount in rows:
            account = self._accounts.get((org, team, key))
            if (more := amount - (account.usage(now) if account else 0)) > 0:
                self.add((org, team, key), more, now)
                added.append((org, team, key, more))
        return added

    def rows(self, now: float, only: Iterable[Who] | None = None) -> list[Used]:
        accounts = self._accounts
        return [(*who, accounts[who].usage(now)) for who in (accounts if only is None else only)]
