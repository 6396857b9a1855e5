"""Rules for organisations, their teams and their shares."""

from collections.abc import Iterable
from fractions import Fraction

from fairgate.config.diagnostics import quote
from fairgate.config.findings import Findings
from fairgate.config.hcl.arithmetic import as_decimal
from fairgate.config.schema import Config, Org, Team


def check_tenants(config: Config, findings: Findings) -> None:
    _shares(config.org, findings)
    for org in config.org:
        _shares(org.team, findings)
    _teams(config, findings)


def _shares(siblings: Iterable[Org | Team], findings: Findings) -> None:
    valid = []
    for block in siblings:
        share = Fraction(block.share or 0)
        if share > 1:
            findings.error(block, "share", "share: must be between 0 and 1 (25% is written 0.25)")
        elif findings.sure(block, "share"):
            valid.append((block, share))
    total = as_decimal(sum((share for _, share in valid), Fraction()))
    so_far = Fraction()
    for block, share in valid:
        so_far += share
        if so_far > 1:
            findings.error(block, "share", f"the shares add up to {total:f}, which is more than 1")
            return


def _teams(config: Config, findings: Findings) -> None:
    seen: dict[str, tuple[Org, Team]] = {}
    for org in config.org:
        for team in org.team:
            first_org, first = seen.setdefault(team.name, (org, team))
            if first is not team and findings.sure(first, "name"):
                where = f"org {quote(first_org.name)} has it on line {findings.line(first)}"
                message = f"duplicate team {quote(team.name)}: team names are global, and {where}"
                findings.error(team, "name", message)
