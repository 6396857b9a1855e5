"""Two runs, paired by case.

The case is the unit of sampling. Its repeats make its pass rate more exact but add no sample,
since a model that fails a case once tends to fail it again.
"""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean

from fairgate.evals.results import Comparison, Run

CONFIDENCE = 0.95

_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def interval(differences: Sequence[float]) -> tuple[float, float]:
    """For the mean of differences between -1 and 1.

    Two made-up cases join them, one won and one lost. Without those, a set on which few cases
    differ would seem to have almost no variance, and so would a bootstrap of it. With one
    attempt a case, this is Bonett and Price's interval for paired proportions.
    """
    padded = [*differences, 1.0, -1.0]
    centre = fmean(padded)
    margin = _Z * sqrt(fmean((each - centre) ** 2 for each in padded) / len(padded))
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def compare(run: Run, baseline: Run) -> Comparison:
    """Both are complete, and have a case in common."""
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
