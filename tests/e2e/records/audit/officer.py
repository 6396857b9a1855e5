"""What the audit tests do to a gateway, and how they read the verdict."""

import json
import signal

from click.testing import CliRunner

from fairgate.cli import main
from tests.support.waiting import until


def fairgate(*arguments, env=None):
    return CliRunner().invoke(main, [str(each) for each in arguments], env=env)


def keygen(path):
    result = fairgate("audit", "keygen", "-o", path)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def verify(*arguments, env=None):
    result = fairgate("audit", "verify", "--json", *arguments, env=env)
    report = json.loads(result.stdout)
    assert result.exit_code == {"intact": 0, "tampered": 1, "unchecked": 3}[report["verdict"]]
    return report


def fault(report):
    assert report["verdict"] == "tampered", report
    return report["problems"][0]["reason"], report["problems"][0]["seq"]


def audit_block(key, settings=""):
    settings += f'\nsigning_key_file = "{key}"\ncheckpoint_interval = "100ms"'
    return f"audit {{\n{settings}\n}}\n"


def folder_export(path):
    return f'export "archive" {{\nkind = "file"\npath = "{path}"\n}}\n'


def entries(gateway, **filters):
    response = gateway.admin.get("/admin/audit", params={"limit": 200} | filters)
    assert response.status_code == 200, response.text
    return response.json()


def settle(gateway):
    """Waits until every entry is signed and anchored, and returns the last one's seq."""

    def anchored():
        report = gateway.admin.post("/admin/audit/verify").json()
        assert report["ok"], report
        return report["anchor_seq"] == report["last"] and report["last"]

    return until(anchored, "the anchor")


def reload(gateway, old="", new="", outcome="ok"):
    count = gateway.metric("reloads_total", outcome=outcome)
    text = gateway.config.read_text()
    assert old in text
    gateway.config.write_text(text.replace(old, new, 1))
    gateway.process.send_signal(signal.SIGHUP)
    until(lambda: gateway.metric("reloads_total", outcome=outcome) > count, "the reload")
