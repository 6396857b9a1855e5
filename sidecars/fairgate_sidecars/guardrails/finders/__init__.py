"""The guardrails that find spans to mask."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from fairgate.infra.config.schema.guardrails import CATEGORIES, Guardrail
from fairgate.wire.contracts.guardrails import CONTEXT_CHARS, Found, Span, Text
from fairgate_sidecars.guardrails.finders.rules import Finder, Hit
from fairgate_sidecars.guardrails.finders.view import view_of

_STRENGTH = {"allow": 0, "log": 1, "mask": 2, "block": 3}


def find(guardrails: Sequence[Guardrail], text: Text) -> Found:
    whole, view = text.text, view_of(text.text)
    # A short context is all that there was, so it can be searched: it may hold a value's label.
    start = text.start if text.start >= CONTEXT_CHARS else 0
    settled = len(view)
    found = []
    for guardrail in guardrails:
        finders = finders_of(guardrail)
        hits = [hit for finder in finders for hit in finder.hits(whole, view, start)]
        found.append((guardrail, hits))
        if text.growing:
            settled = min([settled, *(finder.open_from(whole, view, start) for finder in finders)])
    if text.growing:
        for hit in sorted((hit for _, hits in found for hit in hits), reverse=True):
            if hit.origin < settled < hit.end:
                settled = hit.origin
    spans = [
        span
        for guardrail, hits in found
        for span in _spans(guardrail, [h for h in hits if text.start <= h.start < settled])
    ]
    return Found(sorted(spans, key=lambda span: span.start), max(settled, text.start))


def _spans(guardrail: Guardrail, hits: list[Hit]) -> Iterator[Span]:
    """Of two that overlap, the later gives way, unless its action is the stronger."""
    covered = [0] * len(_STRENGTH)  # how far spans of at least each strength reach
    for hit in sorted(hits, key=lambda hit: (hit.start, -hit.end)):
        strength = _STRENGTH[guardrail.action_for(hit.category)] if hit.category else 0
        if strength and hit.end > covered[strength]:
            yield Span(guardrail.name, hit.category, max(hit.start, covered[strength]), hit.end)
            for weaker in range(strength + 1):
                covered[weaker] = max(covered[weaker], hit.end)


def finders_of(guardrail: Guardrail) -> Sequence[Finder]:
    wanted = [name for name in CATEGORIES[guardrail.type] if guardrail.action_for(name) != "allow"]
    return _build(guardrail.type, frozenset(wanted), guardrail.phone_regions, guardrail.spacy_model)


@lru_cache(maxsize=1024)
def _build(
    kind: str, wanted: frozenset[str], regions: tuple[str, ...] | None, model: Path | None
) -> Sequence[Finder]:
    # Imported here, because Presidio and spaCy cost seconds and 100 MB that secrets do not need.
    if kind == "hide_secrets":
        from fairgate_sidecars.guardrails.finders import secrets

        return [finder for finder in secrets.FINDERS if finder.category in wanted]

    from fairgate_sidecars.guardrails.finders import addresses, names, numbers, phones

    rules = [*addresses.RULES, *numbers.RULES, *phones.rules(regions)]
    finders: list[Finder] = [rule for rule in rules if rule.category in wanted]
    if model is not None and wanted & {"person", "location"}:
        finders.append(names.load(model))
    return finders
