"""The interval, on simulated models whose true difference is known."""

import random
from datetime import UTC, datetime
from statistics import fmean

import pytest

from fairgate.toolkit.evals.gate import compare, interval
from fairgate.toolkit.evals.results import Attempt, CaseResult, Run

TRIALS = 1000

# Each gives one case's chances of passing (baseline, candidate), and has a true mean difference.
WORLDS = {
    "coin tosses": (lambda _: (0.5, 0.5), 0),
    "the same flaky model": (lambda r: (r.betavariate(2, 0.5),) * 2, 0),
    "equals that never vary": (lambda r: (r.random() < 0.8, r.random() < 0.8), 0),
    "equals with their own weak spots": (lambda r: (r.random(), r.random()), 0),
    "a rare loss": (lambda r: (1, r.random() > 0.03), -0.03),
    "a fifth broken": (lambda r: (0.9, 0.9 * (r.random() > 0.2)), -0.18),
    "a gain": (lambda r: (p := r.random(), (1 + p) / 2), 0.25),
}


def intervals(world, cases, repeat, trials=TRIALS):
    rng = random.Random(f"{world} {cases} {repeat}")

    def difference():
        before, after = WORLDS[world][0](rng)
        return sum((rng.random() < after) - (rng.random() < before) for _ in range(repeat)) / repeat

    return [interval([difference() for _ in range(cases)]) for _ in range(trials)]


@pytest.mark.parametrize(("cases", "repeat"), [(5, 10), (25, 1), (25, 5), (100, 1)])
@pytest.mark.parametrize("world", WORLDS)
def test_the_interval_covers_the_truth_and_rarely_raises_a_false_alarm(world, cases, repeat):
    truth, found = WORLDS[world][1], intervals(world, cases, repeat)
    # 95% and 2.5%, with three standard errors of the simulation.
    assert fmean(low <= truth <= high for low, high in found) >= 0.93
    if truth == 0:
        assert fmean(high < 0 for _, high in found) <= 0.04
        assert fmean(low > 0 for low, _ in found) <= 0.04


def test_a_real_regression_is_found():
    assert fmean(high < 0 for _, high in intervals("a fifth broken", 100, 3, 300)) > 0.95


def test_single_attempts_give_bonett_and_prices_interval():
    won, lost, cases = 3, 12, 60
    up, down = (won + 1) / (cases + 2), (lost + 1) / (cases + 2)
    margin = 1.959964 * ((up + down - (up - down) ** 2) / (cases + 2)) ** 0.5
    found = interval([1] * won + [-1] * lost + [0] * (cases - won - lost))
    assert found == pytest.approx((up - down - margin, up - down + margin))


def run(outcomes, repeat=1):
    cases = [
        CaseResult(f"c{number}", "f", [Attempt("passed" if mark == "+" else "failed")] * repeat)
        for number, mark in enumerate(outcomes)
    ]
    return Run("m", datetime.now(UTC), cases)


def test_repeating_the_same_answers_adds_no_confidence():
    once = compare(run("++++++++++"), run("--++++++++"))
    assert once.verdict == "inconclusive"
    assert compare(run("++++++++++", 100), run("--++++++++", 50)) == once


def test_cases_are_paired_by_name_and_only_if_unchanged():
    now, before = run("+-+-"), run("-++")
    before.cases[2].fingerprint = "edited"
    before.cases.reverse()
    found = compare(now, before)
    assert (found.better, found.worse, found.left_out) == (["c0"], ["c1"], ["c2", "c3"])


@pytest.mark.parametrize(("cases", "needed"), [(4, 4), (10, 5), (25, 5), (100, 6), (1000, 6)])
def test_the_fewest_broken_cases_that_count_are_as_documented(cases, needed):
    def verdicts(broken):
        pair = run("-" * broken + "+" * (cases - broken)), run("+" * cases)
        return compare(*pair).verdict, compare(*reversed(pair)).verdict

    assert verdicts(needed) == ("worse", "better")
    assert verdicts(needed - 1) == ("inconclusive", "inconclusive")
