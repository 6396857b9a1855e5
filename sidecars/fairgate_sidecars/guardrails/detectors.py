"""Loads the detector that a guardrail's descriptor names.

A detector is one function, whose signature follows from the descriptor's `kind`:

    finder   def finders(guardrail: Guardrail) -> Sequence[Finder]
    matcher  def match(guardrail: Guardrail, text: str) -> list[str]
    judge    async def judge(check: Check) -> Verdict

Finders and matchers run in worker processes, where a deadline can stop them. Judges run on the
sidecar's event loop. Detectors are imported on first use, because Presidio and spaCy cost seconds
and 100 MB that the other types do not need.
"""

from functools import cache
from pkgutil import resolve_name
from typing import Any

from fairgate.infra.config.schema.guardrails import TYPES


@cache
def detector_for(type_name: str) -> Any:
    return resolve_name(f"{__package__}.{TYPES[type_name].detector}")
