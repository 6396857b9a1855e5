"""A budget passes its soft limit, and people hear of it once."""

from tests.support.processes import free_port, model_block
from tests.support.receivers import HttpReceiver, MailRelay
from tests.support.waiting import until

CHAT = {"model": "m", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}
CHANNELS = ["webhook", "smtp"]


def alerts_block(hook_port, mail_port):
    return f"""
store {{ budget_refresh = "1s" }}
alerts {{
  webhook_url = "http://127.0.0.1:{hook_port}/alerts"
  smtp {{
    server = "127.0.0.1:{mail_port}"
    from   = "gate@example.org"
    to     = ["ops@example.org"]
  }}
}}
"""


def pass_soft_limit(gateway, team):
    budget = {"kind": "team", "name": team, "period": "month", "max_cost": 1, "soft_limit": 0.00001}
    response = gateway.admin.put("/admin/budgets", json=budget)
    assert response.is_success, response.text
    for _ in range(3):
        assert gateway.post("/v1/chat/completions", CHAT, gateway.key(team)).status_code == 200


def wait_for_count(gateway, name, count):
    until(lambda: all(gateway.metric(name, channel=each) >= count for each in CHANNELS), name)


def test_one_alert_for_each_budget_even_across_an_outage_and_a_restart(lab):
    hook_port, mail_port = free_port(), free_port()
    gateway = lab.gateway(model_block("m", lab.engine().url) + alerts_block(hook_port, mail_port))
    pass_soft_limit(gateway, "a1")
    wait_for_count(gateway, "alert_retries_total", 1)
    gateway.stop()

    with HttpReceiver(port=hook_port) as hook, MailRelay(port=mail_port) as relay:
        gateway.start()
        wait_for_count(gateway, "alerts_sent_total", 1)
        pass_soft_limit(gateway, "a1")
        # Alerts leave in order, so a second one for a1 would arrive before this one.
        pass_soft_limit(gateway, "b1")
        wait_for_count(gateway, "alerts_sent_total", 2)
        assert gateway.metric("alerts_raised_total") == 1
        gateway.assert_nothing_held()
        gateway.stop()

    posted = [request.json() for request in hook.requests]
    assert [(each["kind"], each["details"]["name"]) for each in posted] == [
        ("budget_soft_limit", "a1"),
        ("budget_soft_limit", "b1"),
    ]
    subjects = [f"[Fairgate] {each['subject']}" for each in posted]
    assert [letter["Subject"] for letter in relay.letters] == subjects
