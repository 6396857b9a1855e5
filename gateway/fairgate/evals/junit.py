"""A report as JUnit XML: one suite for the cases, and one for the gate's checks."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from fairgate.evals.results import Report
from fairgate.evals.runner import KEPT_CHARS
from fairgate.evals.summary import explanation

# XML 1.0 has no way to write these, and ElementTree lets them through.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit_xml(report: Report, name: str) -> bytes:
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
