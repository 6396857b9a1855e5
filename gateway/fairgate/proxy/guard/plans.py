"""Which guardrails apply to a caller, and what they ask for at each stage."""

from collections.abc import Sequence

from fairgate.infra.config.schema.guardrails import CategoryAction, Guardrail, Stage
from fairgate.tenancy.callers import Caller
from fairgate.wire.errors import ApiError, quoted

_STRICTEST_FIRST = ("refuse", "strip", "allow")


class Checks:
    """The guardrails of one stage, in the configuration's order."""

    def __init__(self, stage: Stage, guardrails: Sequence[Guardrail]) -> None:
        self.stage = stage
        self.all = [each for each in guardrails if each.runs_at(stage)]
        self.maskers = {each.name: each for each in self.all if each.masks}
        self.classifiers = [each for each in self.all if not each.masks]
        self.secrets = {each.name for each in self.all if each.descriptor.searches_raw_text}
        self.restored = {name for name, each in self.maskers.items() if each.restore}
        self.rank = {name: rank for rank, name in enumerate(self.maskers)}
        self.strictest = min(
            self.all, key=lambda each: _STRICTEST_FIRST.index(each.unreadable), default=None
        )

    def treatment(self, guardrail: str, category: str) -> CategoryAction:
        return self.maskers[guardrail].action_for(category)


class GuardPlan:
    def __init__(self, guardrails: Sequence[Guardrail]) -> None:
        self.pre = Checks("pre", guardrails)
        self.post = Checks("post", guardrails)


def make_plan(guardrails: Sequence[Guardrail], caller: Caller) -> GuardPlan | None:
    if lost := set(caller.guardrails) - {each.name for each in guardrails}:
        message = f"This key's guardrail {quoted(min(lost))} is no longer configured."
        raise unavailable(message, retry=False)
    chosen = [
        each
        for each in guardrails
        if caller.org in each.orgs or caller.team in each.teams or each.name in caller.guardrails
    ]
    return GuardPlan(chosen) if chosen else None


def uncheckable(reason: str) -> ApiError:
    return ApiError(400, "guardrail_unreadable", f"The guardrails cannot check this: {reason}.")


def unavailable(message: str, *, retry: bool = True) -> ApiError:
    advice = {"retry-after": "1"} if retry else {"x-should-retry": "false"}
    headers = {"x-fairgate-guard": "error", **advice}
    return ApiError(503, "guardrail_unavailable", message, headers=headers)
