"""The alerts and the dashboard, against promtool and a gateway that has every feature on."""

import json
import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.exporting import LOCAL, logging_block
from tests.support.processes import model_block
from tests.support.tool_servers import Agent, Puppet, allow, server_block
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for
from tests.system.deploy.tools import DEPLOY, promtool, run

pytestmark = pytest.mark.timeout(600)  # the first run installs promtool

RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
NAME = r"\b(?:fairgate|process)_\w+"


@pytest.fixture(scope="module")
def scraped(module_lab, valkey):  # noqa: F811
    tools = Puppet()
    (key := module_lab.path("audit.key")).write_text("a1" * 32)
    gateway = module_lab.gateway(
        model_block("m", module_lab.scripted().url)
        + LOCAL
        + logging_block()
        + server_block("docs", tools.url)
        + f"""
        valkey {{
          url_file = "{valkey.url_file}"
          timeout = "10s"
        }}
        audit {{
          signing_key_file = "{key}"
          anchor = "local"
        }}
        guardrail "secrets" {{
          type = "hide_secrets"
          teams = ["a1"]
          timeout = "60s"
        }}"""
    )
    assert gateway.post(CHAT, body_for(CHAT)).is_success
    assert gateway.post(CHAT, body_for(CHAT), "fg-wrong").status_code == 401
    allow(gateway, "a1", "*")
    Agent(gateway.url, gateway.key()).call("docs.missing")
    until(lambda: "\nfairgate_export_lag_seconds" in gateway.http.get("/metrics").text, "exports")
    yield gateway.http.get("/metrics").text
    tools.close()


def test_promtool_accepts_the_metrics_but_for_the_unit_of_gpu_hours(scraped):
    # GPU-hours are a currency here, and the metric's name is one that stays stable.
    remarks = run(promtool(), "check", "metrics", input=scraped, status=3)
    assert remarks == 'fairgate_gpu_hours_total use base unit "seconds" instead of "hours"\n'


def test_every_metric_and_label_that_is_named_exists(scraped):
    labels = {}
    for name, kind in re.findall(r"(?m)^# TYPE (\S+) (\w+)", scraped):
        labels[f"{name}_bucket" if kind == "histogram" else name] = None
    for family in text_string_to_metric_families(scraped):
        labels |= {sample.name: {"job", "instance", *sample.labels} for sample in family.samples}
    uses = [f"{each['expr']} {each['legendFormat']}" for each in TARGETS]
    uses += [f"{each['expr']} {each['annotations']['summary']}" for each in RULES]
    uses.append(DASHBOARD["templating"]["list"][1]["query"])
    for use in uses:
        named = re.findall(r"by \((.*?)\)|(\w+)=~?\"|{{(?: \$labels\.)?(\w+)", use)
        wanted = set(re.findall(r"\w+", " ".join(map(" ".join, named))))
        for name in re.findall(NAME, use):
            assert name in labels, use
            # One that has counted nothing yet shows no labels.
            assert labels[name] is None or wanted <= labels[name], use


def test_each_alert_has_a_unit_test_that_passes():
    tests = DEPLOY / "prometheus/alerts_test.yaml"
    run(promtool(), "test", "rules", tests)
    tested = set(re.findall(r"alertname: (\w+)\n\s+exp_alerts", tests.read_text()))
    assert tested == {rule["alert"] for rule in RULES}


def test_promtool_accepts_the_dashboards_queries(tmp_path):
    queries = [each["expr"].replace("$__rate_interval", "1m") for each in TARGETS]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    assert f"{len(TARGETS)} rules found" in run(promtool(), "check", "rules", tmp_path / "rules")
