"""Fairgate as an operator runs it: keys, fair share, cache salt, prices, journal and store."""

import secrets
import sys
import time
from importlib.metadata import version

from . import answers
from .failure import BenchFailure
from .targets import ALIAS, UPSTREAM_KEY, Target

AUDIT_SECONDS = 15
CONFIG = """\
listen              = "127.0.0.1:{port}"
state_dir           = "state"
master_key_file     = "master.key"
cache_salt_key_file = "cache-salt.key"

store {{ kind = "sqlite" }}

org "north" {{
  share = 0.8125
  team "language" {{}}
  team "vision" {{}}
}}
org "south" {{
  share = 0.1875
  team "chemistry" {{}}
}}

pool "gpus" {{ capacity = 256 }}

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

    def install(self):
        return version("fairgate")

    def configure(self, upstream):
        self._master_key = secrets.token_hex(32)
        config = CONFIG.format(port=self.port, alias=ALIAS, model=answers.MODEL, upstream=upstream)
        self._write("master.key", self._master_key)
        self._write("cache-salt.key", secrets.token_hex(32))
        self._write("upstream.key", UPSTREAM_KEY)
        path = self._write("gateway.hcl", config)
        return [sys.executable, "-m", "fairgate", "serve", "-c", path], {}

    def enrol(self):
        self.key = self._admin("POST", "/admin/keys", json={"team": "language"})["key"]

    def audit(self):
        # Records reach the store in batches, so the last ones may still be on their way.
        deadline = time.monotonic() + AUDIT_SECONDS
        while (counted := self._counted()) < self.requests and time.monotonic() < deadline:
            time.sleep(0.25)
        if counted != self.requests:
            raise BenchFailure(f"fairgate accounted for {counted} of {self.requests} requests")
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
