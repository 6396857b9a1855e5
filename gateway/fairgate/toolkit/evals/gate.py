"""Judges a run by its pass rate, its latency and its difference from a baseline.

Two runs are paired by case, which is the unit of sampling. Repeats make a case's pass rate more
exact but add no sample, since a model that fails a case once tends to fail it again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import sqrt
from statistics import NormalDist, fmean

from fairgate.toolkit.evals.results import Check, Comparison, Report, Run

CONFIDENCE = 0.95

_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
_WORDS = {"better": "better than", "worse": "worse than", "inconclusive": "no clear change from"}


def interval(differences: Sequence[float]) -> tuple[float, float]:
    """The confidence interval for the mean of differences between -1 and 1.

    Two made-up cases join them, one won and one lost. Without those, a set on which few cases
    differ would seem to have almost no variance, and so would a bootstrap of it. With one
    attempt a case, this is Bonett and Price's interval for paired proportions.
    """
    padded = [*differences, 1.0, -1.0]
    centre = fmean(padded)
    margin = _Z * sqrt(fmean((each - centre) ** 2 for each in padded) / len(padded))
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def compare(run: Run, baseline: Run) -> Comparison:
    """Compares two complete runs, which must have a case in common."""
    before = {(case.name, case.fingerprint): case for case in baseline.cases}
    differences = {
        case.name: float(case.pass_rate - twin.pass_rate)
        for case in run.cases
        if (twin := before.get((case.name, case.fingerprint)))
    }
    low, high = interval(list(differences.values()))
    return Comparison(
        verdict="better" if low > 0 else "worse" if high < 0 else "inconclusive",
        cases=len(differences),
        difference=fmean(differences.values()),
        low=low,
        high=high,
        better=[name for name, difference in differences.items() if difference > 0],
        worse=[name for name, difference in differences.items() if difference < 0],
        left_out=[case.name for case in run.cases if case.name not in differences],
    )


@dataclass(frozen=True)
class Gate:
    """The conditions that a run must meet. `max_latency` is in seconds."""

    min_pass: Fraction
    max_latency: float

    def judge(self, run: Run, baseline: Run | None, error: str | None) -> Report:
        """The report on a run. With an `error` it is incomplete, and nothing is checked."""
        if error:
            return Report(verdict="incomplete", error=error, run=run, baseline=baseline)
        passed, total = run.pass_counts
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
