"""`serve --workers`, and the gateways that must not run side by side."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
from click.testing import CliRunner

from fairgate.cli import main
from tests.support.exporting import LOCAL, Exporter, logging_block, sidecar_block
from tests.support.processes import (
    FAIRGATE,
    MASTER_KEY,
    Gateway,
    Process,
    bearer,
    client,
    model_block,
    write_config,
)
from tests.support.scripted import replay, send
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for


class Workers(Gateway):
    def start(self):
        command = [*self.wrapper, *FAIRGATE, "serve", "-c", str(self.config), "--workers", "3"]
        Process.__init__(self, command, self.config.with_suffix(".log"))
        self.url = self.wait_for_url()
        self.http = client(self.url, headers={"connection": "close"})
        self.admin = client(self.url, headers=bearer(MASTER_KEY) | {"connection": "close"})

    def pids(self):
        return dict(re.findall(r"worker (\d) runs as process (\d+)", self.output()))


def only_with(workers, number):
    """Pauses the others, so that this one takes the next connection."""
    others = [int(pid) for each, pid in workers.pids().items() if each != str(number)]
    for pid in others:
        os.kill(pid, signal.SIGSTOP)
    until(lambda: all(psutil.Process(pid).status() == "stopped" for pid in others))
    return lambda: [os.kill(pid, signal.SIGCONT) for pid in others]


def refusal(config, *flags):
    command = [*FAIRGATE, "serve", "-c", str(config), *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    return done.stderr


def test_workers_share_a_port_their_metrics_and_their_signals(lab, valkey):
    upstream = lab.scripted()
    settings = model_block("m", upstream.url, pool=None) + model_block("pooled", upstream.url)
    exporter = lab.own(Exporter(lab.path("exporter"), LOCAL))
    settings += LOCAL + logging_block(batch_records=1)
    settings += sidecar_block(exporter.token_file, exporter.url)
    workers = lab.own(Workers(write_config(lab.path("w"), settings + valkey.block("3s"))))
    key = workers.key()
    for number in range(3):
        resume = only_with(workers, number)
        try:
            assert workers.post(CHAT, body_for(CHAT), key).is_success
        finally:
            resume()

    def counts():
        names = ("requests_total", "overhead_seconds_count", "capacity", "reserved", "replicas")
        return [workers.metric(name) for name in names]

    until(lambda: counts() == [3, 3, 16, 16, 3])
    until(lambda: workers.metric("export_delivered_total") == 3)
    victim = workers.pids()["2"]
    os.kill(int(victim), signal.SIGKILL)
    assert workers.metric("requests_total") == 3
    until(lambda: workers.pids()["2"] != victim)
    until(lambda: workers.metric("replicas") == 3)
    assert counts()[:3] == [3, 3, 16]
    assert workers.metric("export_delivered_total") == 3  # which every worker has seen by now

    workers.process.send_signal(signal.SIGHUP)
    until(lambda: workers.metric("reloads_total", outcome="ok") == 3)

    def stop_first(_):
        workers.process.terminate()
        until(lambda: len(psutil.Process(workers.process.pid).children()) == 1)

    upstream.will(send(stop_first, replay("chat")))
    assert workers.post(CHAT, body_for(CHAT), key).is_success
    assert workers.process.wait(60) == 0
    assert "Traceback" not in workers.output()


def test_workers_end_with_a_supervisor_that_is_killed(lab, valkey):
    workers = lab.own(Workers(write_config(lab.path("w"), valkey.block())))
    children = psutil.Process(workers.process.pid).children()
    workers.kill()

    def ended(child):
        try:
            return child.status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    until(lambda: len(children) == 3 and all(map(ended, children)))


def test_workers_are_refused_without_shared_state(lab):
    assert "needs a valkey block" in refusal(write_config(lab.path("w"), ""), "--workers", "2")


def test_check_config_refuses_a_bad_url_without_quoting_it(lab):
    config = write_config(lab.path("w"), 'valkey { url_file = "url" }')
    config.with_name("url").write_text("valkey:/:hunter2@127.0.0.1\n")
    result = CliRunner().invoke(main, ["check-config", "-c", str(config)])
    assert result.exit_code == 1
    assert "url_file: the URL must be valkey://" in result.output
    assert "hunter2" not in result.output


def test_a_second_gateway_is_refused_until_the_first_has_died(lab, postgres):
    def story(store):
        first = lab.gateway(store)
        assert "another gateway is running" in refusal(first.config)
        first.kill()
        first.start()

    with ThreadPoolExecutor() as threads:  # each refusal follows a wait
        list(threads.map(story, ["", lab.store(postgres)]))
