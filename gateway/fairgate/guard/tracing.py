"""The spans of one request's guardrails: one for a stage, and under it one for each call."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager

from fairgate.guard.plans import Checks
from fairgate.telemetry.traces import Context, current, within


class GuardTrace:
    def __init__(self) -> None:
        # Taken now, as an answer is checked in a task that an upstream's socket starts.
        self.request = current.get()
        self._stage: Context | None = None

    def begin(self, stage: str) -> Context:
        if self._stage is None:
            self._stage = self.request.child(f"guardrails.{stage}")
        return self._stage

    def call(self, checks: Checks, names: list[str]) -> AbstractContextManager[Context]:
        """A classifier has a call to itself, and the maskers share one."""
        span = self.begin(checks.stage).child(f"guardrail {','.join(names)}", "client")
        if span.sampled:
            types = [each.type for each in checks.all if each.name in names]
            span.set({"fairgate.guardrail.names": names, "fairgate.guardrail.types": types})
        return within(span)

    def close(
        self, checks: Checks, found: Iterable[tuple[str, str, str]], errors: Collection[str]
    ) -> None:
        """Each finding is a guardrail, an action and a category."""
        if self.request.sampled and checks.all:
            span, findings = self.begin(checks.stage), sorted(found)
            for code in errors:
                span.fail(code)
            for name, action, category in findings:
                span.event("finding", _finding(name, action, category))
            span.set(
                {
                    "fairgate.guardrail.names": [each.name for each in checks.all],
                    "fairgate.guardrail.types": [each.type for each in checks.all],
                    "fairgate.guardrail.categories": sorted({each[2] for each in findings}),
                    "fairgate.guardrail.verdict": _verdict({each[1] for each in findings}, errors),
                }
            )
            span.end()
        self._stage = None


def _finding(name: str, action: str, category: str) -> dict[str, str]:
    return {
        "fairgate.guardrail.name": name,
        "fairgate.guardrail.action": action,
        "fairgate.guardrail.category": category,
    }


def _verdict(actions: set[str], errors: Collection[str]) -> str:
    if "block" in actions:
        return "blocked"
    return "error" if errors else "flagged" if actions - {"allow"} else "pass"
