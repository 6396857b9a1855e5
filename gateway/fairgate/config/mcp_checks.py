"""Rules for tool servers."""

from fairgate.config.findings import Findings
from fairgate.config.schema import Config


def check_mcp(config: Config, findings: Findings) -> None:
    pass
