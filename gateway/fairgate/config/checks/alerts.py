"""Rules for the `alerts` block."""

import re

from fairgate.config.findings import Findings
from fairgate.config.schema import Alerts, Config, Smtp
from fairgate.config.values import is_confidential, is_host_name

MAX_RECIPIENTS = 100  # what RFC 5321 has every server accept

_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_LOCAL_PART = re.compile(rf"{_ATOM}(\.{_ATOM})*")
_PLAIN_ADDRESS = 'expected a plain e-mail address in ASCII, like "ops@example.org"'


def check_alerts(config: Config, findings: Findings) -> None:
    alerts = config.alerts
    if alerts is None:
        return
    _webhook(alerts, findings)
    if alerts.smtp is not None:
        _addresses(alerts.smtp, findings)
        _relay(alerts.smtp, findings)
    elif alerts.webhook_url is None:
        findings.warn(config, "alerts", "without webhook_url or smtp, alerts are only logged")


def _webhook(alerts: Alerts, findings: Findings) -> None:
    if alerts.webhook_token_file is None or not findings.sure(alerts, "webhook_url"):
        return
    if alerts.webhook_url is None:
        findings.error(alerts, "webhook_token_file", "webhook_token_file needs webhook_url")
    elif not is_confidential(alerts.webhook_url):
        message = "webhook_url: a token needs https; plain http is for loopback only"
        findings.error(alerts, "webhook_url", message)


def _addresses(smtp: Smtp, findings: Findings) -> None:
    if findings.sure(smtp, "from_") and not _is_mail_address(smtp.from_):
        findings.error(smtp, "from_", f"from: {_PLAIN_ADDRESS}")
    if not findings.sure(smtp, "to"):
        return
    if not 1 <= len(smtp.to) <= MAX_RECIPIENTS:
        findings.error(smtp, "to", f"to: list 1 to {MAX_RECIPIENTS} addresses")
    for index, address in enumerate(smtp.to):
        if not _is_mail_address(address):
            findings.error(smtp, "to", f"to: {_PLAIN_ADDRESS}", item=index)


def _relay(smtp: Smtp, findings: Findings) -> None:
    if findings.sure(smtp, "server") and (smtp.server.host == "0.0.0.0" or not smtp.server.port):
        message = 'server: name the host and the port, like "mail.example.org:587"'
        findings.error(smtp, "server", message)
    if smtp.username is not None and not re.fullmatch(r"[ -~]{1,255}", smtp.username):
        findings.error(smtp, "username", "username: must be one line of printable ASCII")
    if not findings.sure(smtp, "username", "password_file"):
        return
    if smtp.username is not None and smtp.password_file is None:
        findings.error(smtp, "username", "username needs password_file")
    if smtp.username is None and smtp.password_file is not None:
        findings.error(smtp, "password_file", "password_file needs username")


def _is_mail_address(text: str) -> bool:
    local, _, domain = text.rpartition("@")
    if len(text) > 254 or domain.endswith(".") or "=?" in local:
        return False
    return bool(_LOCAL_PART.fullmatch(local)) and is_host_name(domain)
