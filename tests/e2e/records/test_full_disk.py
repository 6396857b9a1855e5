"""What cannot be recorded is not served, and what was served is recorded."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import pytest

from tests.e2e.admin.console.visitor import Visitor
from tests.e2e.admission.replicas.test_workers import Workers
from tests.support.disks import PIPED_LOG, SmallDisk, no_room
from tests.support.processes import FAIRGATE, Gateway, model_block, write_config
from tests.support.receivers import HttpReceiver, answer
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for


class Piped(Gateway):
    wrapper = PIPED_LOG


class PipedWorkers(Workers):
    wrapper = PIPED_LOG


@pytest.fixture(scope="module")
def own_engine(module_lab):
    return module_lab.engine()


@pytest.fixture
def model(own_engine):
    return model_block("m", own_engine.url)


def start(lab, settings, kind=Piped):
    gateway = lab.own(kind(write_config(lab.path("gateway"), settings)))
    assert gateway.post(CHAT, body_for(CHAT)).is_success
    until(lambda: reported(gateway) == 1, "the first record")
    return gateway


def reported(gateway):
    return sum(row["requests"] for row in gateway.spend())


def wait_until_ready(gateway, ready=True):
    until(lambda: gateway.http.get("/readyz").is_success is ready, f"ready to be {ready}", 10)


def answers_until_refused(gateway):
    answers = []

    def ask():
        for _ in range(500):
            answers.append(sdk.chat.completions.create(**body_for(CHAT)))

    sdk = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.key(), max_retries=0)
    with sdk, pytest.raises(openai.InternalServerError) as refusal:
        ask()
    assert (refusal.value.status_code, refusal.value.code) == (503, "accounting_unavailable")
    return len(answers)


@contextmanager
def request_across(fault, gateway, engine):
    """Gives the id of a request that was let in before the fault, and answered during it."""
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        engine.process.send_signal(signal.SIGSTOP)
        try:
            running = threads.submit(gateway.post, CHAT, body_for(CHAT))
            until(lambda: gateway.metric("upstream_inflight"), "the request")
            stack.enter_context(fault)
        finally:
            engine.process.send_signal(signal.SIGCONT)
        assert running.result().is_success
        yield running.result().headers["x-request-id"]


def test_a_full_disk_is_refused_told_and_recovered_from(lab, model):
    with HttpReceiver(answer(204)) as hook:
        gateway = start(lab, f'{model}alerts {{ webhook_url = "{hook.url}" }}')
        console = Visitor(gateway)
        with no_room(gateway.process.pid):
            answered = 1 + answers_until_refused(gateway)
            assert gateway.http.get("/readyz").status_code == 503
            health = gateway.http.get("/healthz")
            assert (health.status_code, health.json()["cause"]) == (503, "disk_full")
            assert gateway.http.get("/status").json()["accounting"]["faults"] == ["disk_full"]
            assert gateway.metric("accounting_unavailable", cause="disk_full") == 1
            assert gateway.admin.get("/admin/accounting").json()["refusing"]
            assert "the disk of state_dir is full" in console.get("/ui/health").text
            assert gateway.admin.post("/admin/keys", json={"team": "b1"}).status_code == 503
            alert = until(lambda: hook.requests, "the alert")[0].json()
        assert (alert["kind"], alert["details"]["cause"]) == ("accounting_unavailable", "disk_full")

        wait_until_ready(gateway)
        assert gateway.post(CHAT, body_for(CHAT)).is_success
        assert reported(gateway) == answered + 1
        assert gateway.http.get("/status").json()["accounting"] == {"faults": [], "waiting": 0}
        assert "state_dir is full" not in console.get("/ui/health").text
        gateway.assert_nothing_held()
        assert (gateway.stop(), len(hook.requests)) == (0, 1)


def test_an_idle_gateway_notices_and_its_alert_is_retried_without_the_store(lab, model):
    with HttpReceiver(answer(500), answer(204)) as hook:
        gateway = start(lab, f'{model}alerts {{ webhook_url = "{hook.url}" }}')
        with no_room(gateway.process.pid):
            wait_until_ready(gateway, False)
            assert answers_until_refused(gateway) == 0
            until(lambda: gateway.metric("alerts_sent_total"), "the second attempt")
        first, second = hook.requests
        assert first.json() == second.json()


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_records_survive_a_restart_on_a_disk_that_is_really_full(lab, model, own_engine, ending):
    disk = lab.own(SmallDisk(lab.path("disk")))
    gateway = start(lab, f'{model}state_dir = "{disk.path}"', disk.gateway)
    with request_across(disk.full(), gateway, own_engine) as request_id:
        answered = 2 + answers_until_refused(gateway)
        if ending == "kill":
            search = [*disk.gateway.wrapper, "grep", "-rq", request_id, disk.path / "journal"]
            until(lambda: subprocess.run(search).returncode == 0, "the reserve")
            gateway.kill()
        else:
            assert gateway.stop() == 0, gateway.output()
        command = [*disk.gateway.wrapper, *FAIRGATE, "serve", "-c", gateway.config]
        refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert refused.returncode == 1
        assert "the disk of state_dir is full" in refused.stderr
    gateway.start()
    # A kill may take the records of its last moment.
    assert (2 if ending == "kill" else answered) <= reported(gateway) <= answered


@pytest.mark.parametrize("workers", [False, True])
def test_a_record_lost_at_shutdown_is_in_the_log_and_the_exit_status(
    lab,
    model,
    own_engine,
    valkey,  # noqa: F811
    workers,
):
    if workers:
        gateway = start(lab, model + valkey.block("3s"), PipedWorkers)
        pids = map(int, gateway.pids().values())
    else:
        gateway = start(lab, model)
        pids = [gateway.process.pid]
    with request_across(no_room(*pids), gateway, own_engine) as request_id:
        assert gateway.stop() == 1
    until(lambda: "1 usage records could not be written" in gateway.output(), "the log")
    [line] = re.findall(r"lost usage record: (.*)", gateway.output())
    assert json.loads(line)["id"] == request_id


def test_postgres_takes_the_records_until_it_is_down_as_well(lab, model, postgres):
    gateway = start(lab, model + lab.store(postgres))
    with no_room(gateway.process.pid):
        gateway.wait_for("not reaching the journal")
        for _ in range(5):
            assert gateway.post(CHAT, body_for(CHAT)).is_success
        assert reported(gateway) == 6
        postgres.stop()
        try:
            answered = 6 + answers_until_refused(gateway)
        finally:
            postgres.start()
        wait_until_ready(gateway)
        until(lambda: gateway.admin.get("/admin/spend").is_success, "the store")
        assert reported(gateway) == answered
