"""Prints the results of `fairgate guard check`: findings, or scores on a labelled file."""

from collections import Counter
from collections.abc import Iterator, Sequence

import click
from msgspec import Struct
from msgspec.structs import asdict

from fairgate.cli.output import Columns, Output, Record, fields, print_json
from fairgate.infra.config.diagnostics import quote
from fairgate.infra.config.schema.guardrails import Guardrail
from fairgate.toolkit.guard_trial import Outcome, Sample


class Score(Struct):
    """How well a guardrail found one category.

    `negatives` counts a classifier's harmless texts. Spans have no such number.
    """

    guardrail: str
    category: str
    labelled: int = 0
    found: int = 0
    recall: float | None = None
    false_alarms: int = 0
    negatives: int | None = None


def print_findings(
    text: str, outcome: Outcome, not_tried: dict[str, str], *, as_json: bool
) -> None:
    blocked = any(each.action == "block" for each in outcome.findings)
    if as_json:
        return print_json(
            {
                "findings": outcome.findings,
                "blocked": blocked,
                "masked": outcome.masked,
                "not_tried": not_tried,
            }
        )
    if not outcome.findings:
        return click.echo("Nothing found.")
    rows = []
    line, counted = 1, 0
    for each in outcome.findings:
        where = "whole text"
        if each.start is not None:
            line, counted = line + text.count("\n", counted, each.start), each.start
            column = each.start - text.rfind("\n", 0, each.start)
            where = f"line {line}, column {column}"
        rows.append(asdict(each) | {"where": where})
    Output(as_json=False).listing("findings", rows, fields("guardrail category action where"))
    if blocked:
        click.echo("\nThe request would be refused.")
    elif outcome.masked != text:
        click.echo(f"\nThe model would read:\n{_printable(outcome.masked.rstrip())}")


def print_scores(
    guardrails: Sequence[Guardrail],
    samples: Sequence[Sample],
    outcomes: Sequence[Outcome],
    not_tried: dict[str, str],
    *,
    as_json: bool,
) -> None:
    pairs = list(zip(samples, outcomes, strict=True))
    scores = [score for guardrail in guardrails for score in _scores(guardrail, pairs)]
    if not scores:
        message = (
            'no guardrail fits the labels: "spans" are for maskers, "injection" for the others'
        )
        raise click.ClickException(message)
    _name_unscored(samples, scores)
    for score in scores:
        score.recall = score.found / score.labelled if score.labelled else None
    if as_json:
        return print_json({"texts": len(samples), "scores": scores, "not_tried": not_tried})
    columns: Columns = {
        **fields("guardrail category labelled found"),
        "recall": _recall,
        "false alarms": _false_alarms,
    }
    Output(as_json=False).listing("scores", [asdict(each) for each in scores], columns)


def _recall(score: Record) -> str:
    return "-" if score["recall"] is None else f"{score['recall']:.1%}"


def _false_alarms(score: Record) -> str:
    alarms, negatives = score["false_alarms"], score["negatives"]
    return f"{alarms} of {negatives} ({alarms / negatives:.1%})" if negatives else str(alarms)


def _name_unscored(samples: Sequence[Sample], scores: Sequence[Score]) -> None:
    """Lists the kinds that no guardrail scored, as a misspelt one would pass for false alarms."""
    scored = {score.category for score in scores}
    labels = (label for sample in samples for label in sample.spans or ())
    if kinds := Counter(label.kind for label in labels if label.category not in scored):
        named = ", ".join(f"{quote(kind)} ({count})" for kind, count in kinds.most_common(20))
        click.echo(f"Not scored, since no guardrail tried has the category: {named}.", err=True)


def _scores(guardrail: Guardrail, pairs: list[tuple[Sample, Outcome]]) -> Iterator[Score]:
    if not guardrail.masks:
        verdicts = [
            (sample.injection, any(each.guardrail == guardrail.name for each in outcome.findings))
            for sample, outcome in pairs
            if sample.injection is not None
        ]
        if verdicts:
            attacks = [flagged for is_attack, flagged in verdicts if is_attack]
            others = [flagged for is_attack, flagged in verdicts if not is_attack]
            counts = len(attacks), sum(attacks), None, sum(others), len(others)
            yield Score(guardrail.name, "injection", *counts)
    elif pairs := [pair for pair in pairs if pair[0].spans is not None]:
        for category in guardrail.active_categories():
            score = Score(guardrail.name, category)
            for sample, outcome in pairs:
                _count_spans(score, sample, outcome)
            yield score


def _count_spans(score: Score, sample: Sample, outcome: Outcome) -> None:
    """Adds one sample to a score. A label is found if none of its letters or digits is left."""
    labels = [range(s.start, s.end) for s in sample.spans or () if s.category == score.category]
    spans = [
        range(each.start or 0, each.end or 0)
        for each in outcome.findings
        if (each.guardrail, each.category) == (score.guardrail, score.category)
    ]
    hidden, labelled = set[int]().union(*spans), set[int]().union(*labels)
    score.labelled += len(labels)
    for label in labels:
        score.found += all(at in hidden for at in label if sample.text[at].isalnum())
    score.false_alarms += sum(labelled.isdisjoint(span) for span in spans)


def _printable(text: str) -> str:
    """Replaces control characters, so that a text cannot drive the terminal."""
    controls = (*range(9), 11, 12, *range(14, 32), *range(127, 160))
    return text.translate(dict.fromkeys(controls, "\ufffd"))
