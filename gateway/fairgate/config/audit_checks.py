"""Rules for the audit block."""

from fairgate.config.findings import Findings
from fairgate.config.schema import Config


def check_audit(config: Config, findings: Findings) -> None:
    pass
