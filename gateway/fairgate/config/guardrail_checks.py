"""Rules for guardrails."""

from fairgate.config.findings import Findings
from fairgate.config.schema import Config


def check_guardrails(config: Config, findings: Findings) -> None:
    pass
