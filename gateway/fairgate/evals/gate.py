"""The verdict on a run."""

from dataclasses import dataclass
from fractions import Fraction

from fairgate.evals.comparison import CONFIDENCE, compare
from fairgate.evals.results import Check, Comparison, Report, Run

_WORDS = {"better": "better than", "worse": "worse than", "inconclusive": "no clear change from"}


@dataclass(frozen=True)
class Gate:
    min_pass: Fraction
    max_latency: float

    def judge(self, run: Run, baseline: Run | None, error: str | None) -> Report:
        if error:
            return Report(verdict="incomplete", error=error, run=run, baseline=baseline)
        passed, total = run.tally
        checks = [self._pass_rate(passed, total), self._latency(run)]
        comparison = None
        if baseline:
            comparison = compare(run, baseline)
            checks.append(_no_regression(comparison, baseline))
        return Report(
            verdict="passed" if all(check.passed for check in checks) else "failed",
            pass_rate=passed / total,
            max_latency_ms=max(case.max_latency_ms for case in run.cases),
            checks=checks,
            comparison=comparison,
            run=run,
            baseline=baseline,
        )

    def _pass_rate(self, passed: int, total: int) -> Check:
        shown = passed * 1000 // total / 10  # rounded down: one failure is never "100%"
        detail = f"{shown:g}% ({passed} of {total}); the minimum is {float(self.min_pass * 100):g}%"
        return Check("pass rate", Fraction(passed, total) >= self.min_pass, detail)

    def _latency(self, run: Run) -> Check:
        budget = round(self.max_latency * 1000, 6)
        slowest = max(run.cases, key=lambda case: case.max_latency_ms)
        detail = f"at most {slowest.max_latency_ms} ms ({slowest.name}); the budget is "
        detail += f"{budget:.12g} ms"
        if over := sum(case.max_latency_ms > budget for case in run.cases):
            detail += f", and {over} of {len(run.cases)} cases went over it"
        return Check("latency", not over, detail)


def _no_regression(comparison: Comparison, baseline: Run) -> Check:
    detail = (
        f"{_WORDS[comparison.verdict]} {baseline.label}: {comparison.difference * 100:+.1f} points "
        f"({CONFIDENCE:.0%} interval {comparison.low * 100:+.1f} to {comparison.high * 100:+.1f}, "
        f"n = {comparison.cases})"
    )
    return Check("baseline", comparison.verdict != "worse", detail)
