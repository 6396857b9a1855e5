"""Fairgate as an operator runs it: keys, limits, budgets, fair share, journal and store."""

import secrets
import sys
import time
from importlib.metadata import version

from . import answers
from .failure import BenchFailure
from .targets import ALIAS, UPSTREAM_KEY, Target

AUDIT_SECONDS = 15
# Checked and counted on every request, and too wide to refuse one.
KEY_LIMITS = {"rpm": 10**9, "tpm": 10**12, "max_inflight": 10**6}
BUDGET = 10**6
CONFIG = """\
listen              = "127.0.0.1:{port}"
state_dir           = "state"
master_key_file     = "master.key"
cache_salt_key_file = "cache-salt.key"

{settings}
store {{ kind = "sqlite" }}

org "north" {{
  share = 0.8125
  team "language" {{}}
  team "vision" {{}}
{teams}
}}
org "south" {{
  share = 0.1875
  team "chemistry" {{}}
}}

pool "gpus" {{
  capacity    = {capacity}
  max_waiting = 20000
}}

model "{alias}" {{
  upstream_model = "{model}"
  pool           = "gpus"
  key_file       = "upstream.key"
  cost {{
    input_per_mtok  = 0.02
    output_per_mtok = 0.20
    cached_per_mtok = 0.002
  }}
  upstream "instant" {{ base_url = "{upstream}" }}
}}
"""


class Fairgate(Target):
    name = "fairgate"
    ready_path = "/healthz"
    model = ALIAS
    capacity = 4096
    settings = ""
    more_teams = ()

    def install(self):
        return version("fairgate")

    def configure(self, upstream):
        self._master_key = secrets.token_hex(32)
        config = CONFIG.format(
            port=self.port,
            alias=ALIAS,
            model=answers.MODEL,
            upstream=upstream,
            capacity=self.capacity,
            settings=self.settings,
            teams="\n".join(f'  team "{team}" {{}}' for team in self.more_teams),
        )
        self._write("master.key", self._master_key)
        self._write("cache-salt.key", secrets.token_hex(32))
        self._write("upstream.key", UPSTREAM_KEY)
        path = self._write("gateway.hcl", config)
        return [sys.executable, "-m", "fairgate", "serve", "-c", path], {}

    def enrol(self):
        made = self._admin("POST", "/admin/keys", json={"team": "language"} | KEY_LIMITS)
        self.key, self.key_id = made["key"], made["id"]
        for kind, name in (("org", "north"), ("team", "language"), ("key", self.key_id)):
            self.set_budget(kind, name)

    def set_budget(self, kind, name):
        self._admin("PUT", "/admin/budgets", json={"kind": kind, "name": name, "max_cost": BUDGET})

    def audit(self):
        # Records reach the store in batches, so the last ones may still be on their way.
        deadline = time.monotonic() + AUDIT_SECONDS
        while (counted := self._counted()) < self.requests and time.monotonic() < deadline:
            time.sleep(0.25)
        if counted != self.requests:
            raise BenchFailure(f"fairgate accounted for {counted} of {self.requests} requests")
        budgets = self._admin("GET", "/admin/budgets")["budgets"]
        if not all(budget["spent"] and not budget["held"] for budget in budgets):
            raise BenchFailure("fairgate did not charge every budget, or still holds some")
        print(f"fairgate accounted for exactly the {counted:,} requests sent", file=sys.stderr)

    def _counted(self):
        return sum(
            row["requests"] for row in self._admin("GET", "/admin/spend?format=json")["rows"]
        )

    def _admin(self, method, path, json=None):
        headers = {"Authorization": f"Bearer {self._master_key}"}
        answer = self.http.request(method, path, json=json, headers=headers, timeout=AUDIT_SECONDS)
        if not answer.is_success:
            raise BenchFailure(f"fairgate refused {path}: {answer.status_code} {answer.text}")
        return answer.json()

    def _write(self, name, text):
        path = self.folder / name
        path.touch(mode=0o600)
        path.write_text(text)
        return path


class OtherCheckout(Fairgate):
    """The gateway of another checkout, to compare two versions in one run."""

    def __init__(self, scratch, checkout):
        self.name, self._checkout = checkout.name, checkout.resolve()
        super().__init__(scratch)

    def configure(self, upstream):
        command, _ = super().configure(upstream)
        return command, {"PYTHONPATH": f"{self._checkout}/gateway:{self._checkout}/sidecars"}
