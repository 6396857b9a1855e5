"""Writes a report as lines for people, or as JUnit XML."""

import re
from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from fairgate.toolkit.evals.results import CaseResult, Report, Run
from fairgate.toolkit.evals.runner import KEPT_CHARS, NOT_RUN, shortened

SHOWN_CHARS = 300
SHOWN_NAMES = 20

# XML 1.0 has no way to write these, and ElementTree lets them through.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def report_lines(report: Report) -> Iterator[str]:
    """The lines to print. They quote models, so whoever prints them must escape them."""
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
        passed, total = baseline.pass_counts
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
        yield from _other_model_notes(run)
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


def _other_model_notes(run: Run) -> Iterator[str]:
    served = Counter(attempt.served_by for case in run.cases for attempt in case.attempts)
    for model, times in served.items():
        if model and model != run.model:
            yield f"Note: {model} gave {times} of the answers for {run.label}."


def junit_xml(report: Report, name: str) -> bytes:
    """One suite for the cases, and one for the gate's checks."""
    root = Element("testsuites", name="fairgate eval")
    started = report.run.started_at.strftime("%Y-%m-%dT%H:%M:%S")
    cases = SubElement(root, "testsuite", name=name, timestamp=started)
    for case in report.run.cases:
        problem = "error" if not case.complete else "failure" if case.pass_rate < 1 else None
        seconds = sum(attempt.latency_ms for attempt in case.attempts) / 1000
        _add(cases, case.name, problem, list(explanation(case, KEPT_CHARS)), seconds)
    gate = SubElement(root, "testsuite", name=f"{name}.gate", timestamp=started)
    for check in report.checks:
        _add(gate, check.name, None if check.passed else "failure", [check.detail])
    if report.error:
        _add(gate, "run", "error", [report.error])
    for element in (root, cases, gate):
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(total, str(len(element.findall(f".//{tag}"))))
        seconds = sum(float(test.attrib["time"]) for test in element.iter("testcase"))
        element.set("time", f"{seconds:.3f}")
    indent(root)
    text = _NOT_XML.sub(lambda char: ascii(char[0])[1:-1], tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode()


def _add(
    suite: Element, name: str, problem: str | None, lines: list[str], seconds: float = 0
) -> None:
    test = SubElement(
        suite, "testcase", classname=suite.attrib["name"], name=name, time=f"{seconds:.3f}"
    )
    if problem:
        SubElement(test, problem, message=lines[0]).text = "\n".join(lines)
    elif lines:
        SubElement(test, "system-out").text = "\n".join(lines)
