"""What a client is told when a pool or a budget will not take its request."""

from fairgate.budgets.definitions import BudgetView
from fairgate.fairshare.messages import Ask, Policy, Refusal
from fairgate.wire.errors import ApiError


def no_upstream() -> ApiError:
    message = "No upstream serves this model at the moment."
    return ApiError(503, "no_upstream", message, headers={"retry-after": "10"})


def refusal_error(refusal: Refusal, ask: Ask, policy: Policy) -> ApiError:
    if refusal.reason == "no_engine":
        return no_upstream()
    if refusal.reason == "too_large":
        message = (
            f"The request makes {ask.weight} sequences (prompts times 'n'), and the pool runs "
            f"{policy.most_at_once} at once. Split it."
        )
        return ApiError(400, "too_many_sequences", message)
    why = {
        "queue_full": "the queue is full and this key has the most waiting in it",
        "queue_timeout": f"no slot came free for this request within {policy.max_wait:g} s",
    }[refusal.reason]
    message = f"The share of '{ask.org}' in pool '{policy.name}' is all in use, and {why}."
    return ApiError(429, refusal.reason, message, headers={"retry-after": str(refusal.retry_after)})


def budget_spent(budget: BudgetView) -> ApiError:
    message = (
        f"The budget of {budget.label} is spent: {budget.spent:f} of {budget.limit:f} "
        f"{budget.unit} this {budget.period}. It starts again on {budget.resets_at:%Y-%m-%d} (UTC)."
    )
    # The SDKs would otherwise send it three times.
    return ApiError(429, "insufficient_quota", message, headers={"x-should-retry": "false"})


def budget_held(budget: BudgetView) -> ApiError:
    message = (
        f"What is left of the budget of {budget.label} is held by requests that are still "
        "running, and not yet spent. Try again when they have ended, or set a lower token limit."
    )
    return ApiError(429, "budget_held", message, headers={"retry-after": "5"})


def budget_split(budget: BudgetView) -> ApiError:
    message = (
        f"The gateway's replicas cannot reach each other, and this one has used its part of what "
        f"is left of the budget of {budget.label}. Try again shortly."
    )
    return ApiError(429, "budget_held", message, headers={"retry-after": "5"})
