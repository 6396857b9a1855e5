"""What a run found. These structs are the format of `--json`, which later runs read back."""

from datetime import datetime
from fractions import Fraction
from pathlib import Path
from typing import Literal

import msgspec

from fairgate.toolkit.evals.documents import BadFile, read_json

FORMAT = "fairgate-eval/1"
MAX_FILE_BYTES = 1024 * 1024 * 1024


class Attempt(msgspec.Struct, omit_defaults=True):
    """One answer to one case."""

    outcome: Literal["passed", "failed", "error"]  # an error says nothing about the model
    latency_ms: int = 0
    reasons: list[str] = []
    answer: str = ""
    served_by: str = ""


class CaseResult(msgspec.Struct):
    name: str
    fingerprint: str
    attempts: list[Attempt]

    @property
    def passed(self) -> int:
        return sum(attempt.outcome == "passed" for attempt in self.attempts)

    @property
    def complete(self) -> bool:
        return bool(self.attempts) and all(each.outcome != "error" for each in self.attempts)

    @property
    def pass_rate(self) -> Fraction:
        return Fraction(self.passed, len(self.attempts))

    @property
    def max_latency_ms(self) -> int:
        return max((attempt.latency_ms for attempt in self.attempts), default=0)


class Run(msgspec.Struct):
    """The results of one model on a golden set."""

    model: str | None  # None for the gateway's default
    started_at: datetime
    cases: list[CaseResult]

    @property
    def label(self) -> str:
        return self.model or "the default model"

    @property
    def pass_counts(self) -> tuple[int, int]:
        """Attempts that passed, and all attempts."""
        return sum(c.passed for c in self.cases), sum(len(c.attempts) for c in self.cases)


class Comparison(msgspec.Struct):
    """A run against its baseline.

    Differences are of pass rates, from -1 to 1, and positive where the run is better.
    """

    verdict: Literal["better", "worse", "inconclusive"]
    cases: int
    difference: float
    low: float
    high: float
    better: list[str]
    worse: list[str]
    left_out: list[str]


class Check(msgspec.Struct):
    """One condition of the gate."""

    name: Literal["pass rate", "latency", "baseline"]
    passed: bool
    detail: str


class Report(msgspec.Struct, kw_only=True):
    """The verdict, with the runs that it rests on."""

    format: str = FORMAT
    verdict: Literal["passed", "failed", "incomplete"]
    error: str | None = None  # why it is incomplete
    pass_rate: float | None = None
    max_latency_ms: int | None = None
    checks: list[Check] = []
    comparison: Comparison | None = None
    run: Run
    baseline: Run | None = None


def load_run(path: Path) -> Run:
    """Reads the run in a kept report, for use as a baseline. Raises BadFile."""
    document = read_json(path, MAX_FILE_BYTES)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BadFile(path, f'not the output of `fairgate eval --json` ("format": "{FORMAT}")')
    try:
        report = msgspec.convert(document, Report)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise BadFile(path, f"damaged: {error}") from None
    if not all(case.complete for case in report.run.cases):
        raise BadFile(path, "that run is incomplete, so it cannot be a baseline")
    return report.run
