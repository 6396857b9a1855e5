"""Rules for where the gateway listens."""

from fairgate.config.findings import Findings
from fairgate.config.schema import Config


def check_listeners(config: Config, findings: Findings) -> None:
    admin = config.admin_listen
    if admin and admin.port and admin == config.listen and findings.sure(config, "listen"):
        message = "admin_listen: this is the address of listen; give another port, or leave it out"
        findings.error(config, "admin_listen", message)
