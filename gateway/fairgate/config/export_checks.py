"""Rules for exports and request logs."""

from fairgate.config.findings import Findings
from fairgate.config.schema import Config


def check_exports(config: Config, findings: Findings) -> None:
    pass
