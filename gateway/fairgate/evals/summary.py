"""A report as lines to read. They quote models, so whoever prints them must escape them."""

from collections import Counter
from collections.abc import Iterator

from fairgate.evals.results import CaseResult, Report, Run
from fairgate.evals.runner import NOT_RUN, shortened

SHOWN_CHARS = 300
SHOWN_NAMES = 20


def report_lines(report: Report) -> Iterator[str]:
    width = min(48, max(len(case.name) for case in report.run.cases))
    for case in report.run.cases:
        if all(attempt == NOT_RUN for attempt in case.attempts):
            continue  # the last line says why
        status = "ERROR" if not case.complete else "PASS" if case.pass_rate == 1 else "FAIL"
        count = f"  {case.passed}/{len(case.attempts)}" if len(case.attempts) > 1 else ""
        yield f"{f'[{status}]':7} {case.name:{width}} {case.max_latency_ms:6} ms{count}"
        yield from (f"        {line}" for line in explanation(case, SHOWN_CHARS))
    yield ""
    for check in report.checks:
        yield f"{'[PASS]' if check.passed else '[FAIL]':7} {check.name}: {check.detail}"
    if (comparison := report.comparison) and (baseline := report.baseline):
        passed, total = baseline.tally
        when = f"{baseline.started_at:%Y-%m-%d %H:%M %Z}"
        yield f"        {baseline.label} passed {passed} of {total} on {when}"
        for title, names in (
            ("worse on", comparison.worse),
            ("better on", comparison.better),
            ("left out, as new or changed", comparison.left_out),
        ):
            if names:
                more = f" and {len(names) - SHOWN_NAMES} more" if len(names) > SHOWN_NAMES else ""
                yield f"        {title}: {', '.join(names[:SHOWN_NAMES])}{more}"
    for run in filter(None, (report.run, report.baseline)):
        yield from _stand_ins(run)
    if report.error:
        yield f"COULD NOT RUN: {report.error}"
    elif failed := [check.name for check in report.checks if not check.passed]:
        yield f"FAILED: {', '.join(failed)}"
    else:
        yield "OK"


def explanation(case: CaseResult, answer_chars: int) -> Iterator[str]:
    """Each reason once, then the first answer that failed."""
    reasons = Counter(
        f"the answer {reason}" if attempt.outcome == "failed" else f"not checked: {reason}"
        for attempt in case.attempts
        for reason in attempt.reasons
    )
    for reason, times in reasons.items():
        yield reason + (f" ({times} times)" if times > 1 else "")
    for attempt in case.attempts:
        if attempt.outcome == "failed" and (attempt.answer or attempt.served_by):
            yield f"it was: {shortened(attempt.answer, answer_chars) or '(empty)'}"
            return


def _stand_ins(run: Run) -> Iterator[str]:
    served = Counter(attempt.served_by for case in run.cases for attempt in case.attempts)
    for model, times in served.items():
        if model and model != run.model:
            yield f"Note: {model} gave {times} of the answers for {run.label}."
