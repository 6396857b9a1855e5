"""Names that one block takes from another. A typo must not switch a rule off in silence."""

from collections.abc import Iterable
from typing import Literal

from fairgate.config.diagnostics import did_you_mean, quote
from fairgate.config.findings import Findings
from fairgate.config.schema import Block, Config


def check_declared(
    config: Config,
    findings: Findings,
    blocks: Iterable[Block],
    field: Literal["teams", "orgs", "team", "org"],
) -> None:
    """That an org block declares every name in this field of each block."""
    sure = findings.sure(config, "org") and all(
        findings.sure(org, "name", "team") and all(findings.sure(t, "name") for t in org.team)
        for org in config.org
    )
    if not sure:
        return
    # An organisation without teams has one of its own name.
    teams = [each.name for org in config.org for each in org.team or (org,)]
    noun, names = ("team", teams) if "team" in field else ("org", [o.name for o in config.org])
    known = dict.fromkeys(names)
    for block in blocks:
        named = getattr(block, field)
        for index, name in [(None, named)] if isinstance(named, str) else enumerate(named or ()):
            if name not in known:
                advice = did_you_mean(findings.report.closest(name, known))
                advice = advice or "; declare it in an org block"
                findings.error(block, field, f"unknown {noun} {quote(name)}{advice}", item=index)
