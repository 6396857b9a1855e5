"""Who is guarded, and the check of any JSON value, such as a tool's arguments or its result.

A running gateway's `Guards` is `core.pipeline.guards`, from `add_guardrails` on. It follows
reloads, so keep it, and ask `of(caller)` for each request.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from fairgate.infra.config.schema import Config
from fairgate.infra.config.schema.guardrails import Guardrail, Stage
from fairgate.proxy.guard.decisions import Decisions
from fairgate.proxy.guard.plans import Checks, GuardPlan, make_plan
from fairgate.proxy.guard.review import FindingsCache, Review, Services, aside, conversation
from fairgate.proxy.guard.texts import TextSlot
from fairgate.proxy.guard.tickets import GuardTickets
from fairgate.tenancy.callers import Caller

MAX_PLANS = 10_000


class Guarding:
    """One caller's guardrails. Stage "pre" is for what goes toward a model, and "post" for what
    a model wrote. A refusal is an `ApiError`, and is audited like every finding."""

    def __init__(self, services: Services, plan: GuardPlan, caller: Caller, scope: str) -> None:
        self.plan = plan
        self._services = services
        self._caller = caller
        self._scope = scope

    def review(
        self, request_id: str, headers: dict[str, str], tags: tuple[str, ...] = ()
    ) -> Review:
        """Guard models are charged under the request's `tags`, as the request itself is."""
        caller = replace(self._caller, tags=tags) if tags else self._caller
        tally = Decisions(self._services.books, caller, request_id, headers)
        return Review(self._services, caller, self._scope, tally)

    async def check_values(
        self, stage: Stage, values: Sequence[object], *, request_id: str, role: str
    ) -> list[object]:
        """The values, masked. Keys, strings and numbers are all read, so take binary data out
        first. At "post", a guardrail with `restore` only logs: it has put those values there."""
        checks, review, box = self._checks(stage), self.review(request_id, {}), list(values)
        slots = [TextSlot(box, index, role) for index, value in enumerate(box) if value]
        size = sum(len(slot.text) + 128 for slot in slots)
        try:
            if checks.maskers:
                spared = self.plan.pre.restored if stage == "post" else set()
                await review.mask(checks, slots, size, spared)
            if checks.classifiers:
                messages = await aside(size, lambda: conversation(slots))
                if stage == "pre":
                    await review.judge(checks, checks.classifiers, messages)
                elif messages:
                    await review.judge(checks, checks.classifiers, [], messages[0].content)
        finally:
            review.tally.close(checks)
        return box

    def keeps_unreadable(self, stage: Stage, what: str, place: str, *, request_id: str) -> bool:
        """Applies `unreadable` to, say, "an image" in "the tool's result". False: strip it."""
        checks, review = self._checks(stage), self.review(request_id, {})
        try:
            return review.unreadable(checks, what, place, fixed=False) == "allow"
        finally:
            review.tally.close(checks)

    def _checks(self, stage: Stage) -> Checks:
        return self.plan.pre if stage == "pre" else self.plan.post


class Guards:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._guardrails: Sequence[Guardrail] = ()
        self._isolation = "team"
        self._plans: dict[tuple[str, str, tuple[str, ...]], GuardPlan | None] = {}

    def configure(self, config: Config, master_key: str) -> None:
        self.services.tickets = GuardTickets(master_key)
        self._isolation = config.cache_isolation
        if config.guardrail != self._guardrails:
            self._guardrails = config.guardrail
            self._plans.clear()
            self.services.memory = FindingsCache()

    def of(self, caller: Caller) -> Guarding | None:
        """Raises `ApiError` for a key that names a guardrail which is no longer configured."""
        who = caller.org, caller.team, caller.guardrails
        try:
            plan = self._plans[who]
        except KeyError:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            plan = self._plans[who] = make_plan(self._guardrails, caller)
        if plan is None:
            return None
        scopes = {"key": f"key:{caller.key_id}", "team": f"team:{caller.team}"}
        scope = scopes.get(self._isolation, f"org:{caller.org}")
        return Guarding(self.services, plan, caller, scope)
