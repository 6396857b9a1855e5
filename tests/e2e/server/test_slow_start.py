"""A gateway whose sidecars take long to start."""

import time

import psutil

from tests.support.processes import FAIRGATE, Process, client, model_block, write_config
from tests.support.waiting import until

SETTINGS = """
store { budget_refresh = "1s" }
export "local" {
  kind = "file"
  path = "archive"
}
"""


def test_budgets_are_not_stale_when_it_begins_to_listen(lab):
    config = write_config(lab.folder, SETTINGS + model_block("m", lab.scripted().url))
    gateway = lab.own(Process([*FAIRGATE, "serve", "-c", config], lab.path("out.log")))

    def sidecars():
        children = psutil.Process(gateway.process.pid).children()
        return [child for child in children if "exporter" in " ".join(child.cmdline())]

    [sidecar] = until(sidecars, "the exporter", 60)
    sidecar.suspend()
    time.sleep(3.1)  # three periods, after which budgets count as unreadable
    sidecar.resume()
    assert client(gateway.wait_for_url()).get("/readyz").status_code == 200
