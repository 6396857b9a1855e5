"""What a client is told when its pool will not take a request."""

from fairgate.fairshare.messages import Ask, Policy, Refusal
from fairgate.wire.errors import ApiError


def refusal_error(refusal: Refusal, ask: Ask, policy: Policy) -> ApiError:
    if refusal.reason == "too_large":
        message = (
            f"The request makes {ask.weight} sequences (prompts times 'n'), and the pool runs "
            f"{policy.capacity} at once. Split it."
        )
        return ApiError(400, "too_many_sequences", message)
    why = {
        "queue_full": "the queue is full and this key has the most waiting in it",
        "queue_timeout": f"no slot came free for this request within {policy.max_wait:g} s",
    }[refusal.reason]
    message = f"The share of '{ask.org}' in pool '{policy.name}' is all in use, and {why}."
    return ApiError(429, refusal.reason, message, headers={"retry-after": str(refusal.retry_after)})
