"""A real Valkey on loopback. A test folder imports the fixture `valkey` from here."""

import itertools
import secrets
import shutil
import signal
import subprocess

import pytest

from fairgate.infra.config import schema
from tests.support import servers
from tests.support.processes import free_port
from tests.support.waiting import until


def find_valkey():
    return servers.find_programs(["valkey-server"], package="valkey-server")


class ValkeyServer:
    """Keeps nothing on disk, so it comes back empty. `tls` is a certificate and a key file."""

    def __init__(self, programs, tls=None):
        self.port = free_port()
        self.password = secrets.token_hex(12)
        self.url = f"valkey{'s' if tls else ''}://:{self.password}@127.0.0.1:{self.port}"
        self._folder = servers.scratch_folder("valkey")
        self.url_file = self._folder / "url"
        self.url_file.write_text(self.url + "\n")
        ports = ["--port", self.port]
        if tls:
            ports = ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            ports += ["--tls-cert-file", tls[0], "--tls-key-file", tls[1]]
        options = ["--bind", "127.0.0.1", "--save", "", "--requirepass", self.password]
        self._command = [str(part) for part in (programs / "valkey-server", *ports, *options)]
        self._numbers = itertools.count()
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def settings(self, **fields):
        """With a prefix of its own, and patience for a busy machine."""
        fields = {"prefix": f"test{next(self._numbers)}", "timeout": 5} | fields
        return schema.Valkey(url_file=schema.SecretRef("file", str(self.url_file)), **fields)

    def block(self, timeout="5s"):
        """The same, as HCL."""
        lines = f'url_file = "{self.url_file}"\nprefix = "{self.settings().prefix}"'
        return f'\nvalkey {{\n{lines}\ntimeout = "{timeout}"\n}}\n'

    def start(self):
        """Returns once it accepts connections. Does nothing if it is running."""
        if self._process:
            return
        log = self._folder / "log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                self._command, stdout=output, stderr=output, cwd=self._folder
            )

        def ready():
            assert self._process.poll() is None, f"Valkey did not start:\n{log.read_text()}"
            return "Ready to accept" in log.read_text()

        until(ready, "Valkey")

    def stop(self):
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()

    def restart(self):
        self.stop()
        self.start()

    def pause(self):
        """It keeps its connections and takes new ones, and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="module")
def valkey():
    """A test that stops or pauses this server brings it back before it ends."""
    with ValkeyServer(find_valkey()) as server:
        yield server
