"""A budget as the store keeps it, and as administrators read it."""

from datetime import datetime
from decimal import Decimal

from fairgate.wire.admin.budgets import NewBudget


class Budget(NewBudget, frozen=True, kw_only=True):
    increase: Decimal | None = None
    increase_expires_at: datetime | None = None

    def counts_like(self, other: "Budget") -> bool:
        """Says whether the two add up the same spend, given that their identity is the same."""
        return (self.period, self.entitled) == (other.period, other.entitled)


class BudgetView(Budget, frozen=True, kw_only=True):
    limit: Decimal  # with the increase, while that lasts
    spent: Decimal
    held: Decimal  # by requests in flight
    remaining: Decimal
    resets_at: datetime
