"""What every measured server has in common, and the upstream as the first of them."""

import socket
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from . import answers
from .failure import BenchFailure
from .processes import ProcessTree

ROOT = Path(__file__).resolve().parents[3]
READY_SECONDS = 90
# Gateways offer the model under this name, so they must rewrite requests and answers.
ALIAS = "llama-3.3-70b"
UPSTREAM_KEY = "upstream-key"


class Target:
    name: str
    ready_path = "/health"
    model = answers.MODEL
    key = UPSTREAM_KEY

    def __init__(self, scratch):
        self.folder = scratch / self.name
        self.folder.mkdir()
        self.requests = 0

    def install(self):
        """Makes the program available and returns its version."""
        raise NotImplementedError

    def configure(self, upstream):
        """Writes what the program needs into its folder; returns its command and variables."""
        raise NotImplementedError

    def enrol(self):
        """Gets `key`, if only the running program can issue it."""

    def next_key(self):
        return self.key

    def audit(self):
        """Fails unless the program's own records agree with what was sent to it."""

    @contextmanager
    def running(self, upstream):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command, env = self.configure(upstream)
        with httpx.Client(base_url=self.url, trust_env=False) as self.http:
            started = time.monotonic()
            self.process = ProcessTree(command, self.folder, env)
            try:
                self._wait_until_ready(started + READY_SECONDS)
                self.ready_seconds = time.monotonic() - started
                self.enrol()
                yield self
            except Exception as error:
                if output := self.process.last_output():
                    error.add_note(f"\nLast output of {self.name}:\n{output}")
                raise
            finally:
                self.process.stop()

    def _wait_until_ready(self, deadline):
        while self.process.running() and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.http.get(self.ready_path).status_code == 200:
                    return
            time.sleep(0.01)
        raise BenchFailure(f"{self.name} did not become ready")


class Direct(Target):
    name = "direct"
    flags = ()

    def install(self):
        return None

    def configure(self, upstream):
        command = [sys.executable, "-m", f"{__package__}.upstream", self.port, *self.flags]
        return command, {"PYTHONPATH": str(ROOT)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
