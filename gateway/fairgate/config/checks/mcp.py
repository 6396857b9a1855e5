"""Rules for tool servers."""

from fairgate.config.findings import Findings
from fairgate.config.schema import Config
from fairgate.config.schema.mcp import McpServer
from fairgate.config.values import is_confidential
from fairgate.contracts.mcp import SERVER_NAME


def check_mcp(config: Config, findings: Findings) -> None:
    for server in config.mcp_server:
        if not SERVER_NAME.fullmatch(server.name):
            message = "invalid mcp_server name: use 1 to 32 ASCII letters, digits, _ or -"
            findings.error(server, "name", message)
        if findings.sure(server, "url"):
            _url(server, findings)


def _url(server: McpServer, findings: Findings) -> None:
    if "?" in server.url:
        findings.error(server, "url", "url: the URL must not have a query")
    elif server.token_file and not is_confidential(server.url):
        findings.error(server, "url", "url: a token needs https; plain http is for loopback only")
