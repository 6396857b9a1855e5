"""Exporters as processes, and what they have written."""

import contextlib
import gzip
import json
import re
import signal
import socket
import threading

import psutil

from tests.support.processes import FAIRGATE, Process, free_port, write_config
from tests.support.waiting import until

TOKEN = "the-sidecar-token"
LOCAL = '\nexport "local" {\n kind = "file"\n path = "out"\n}\n'


def logging_block(name="log", teams=("a1",), destination="local", **settings):
    settings = {"teams": list(teams), "destination": destination} | settings
    lines = "".join(f"  {key} = {json.dumps(value)}\n" for key, value in settings.items())
    return f'\nlogging "{name}" {{\n{lines}}}\n'


def sidecar_block(token_file, *urls, settings=""):
    lines = f'urls = {json.dumps(urls)}\n token_file = "{token_file}"\n {settings}'
    return f'\nsidecar "exporter" {{\n {lines}\n}}\n'


class Exporter(Process):
    """`fairgate sidecar exporter`, with a folder of its own and the same port at each start."""

    def __init__(self, folder, settings, *flags):
        self.folder, self._flags, self._port = folder, flags, free_port()
        self.token_file = folder / "token"
        self.configure(settings)
        self.token_file.write_text(TOKEN + "\n")
        self.start()

    def configure(self, settings):
        block = sidecar_block(self.token_file, f"http://127.0.0.1:{self._port}")
        self.config = write_config(self.folder, settings + block)

    def start(self):
        command = [*FAIRGATE, "sidecar", "exporter", "-c", str(self.config)]
        command += ["--listen", f"127.0.0.1:{self._port}", *self._flags]
        super().__init__(command, self.folder / "exporter.log")
        self.url = self.wait_for_url()


def reload(process):
    """Whether the gateway or the exporter took its file."""

    def outcomes():
        return re.findall("configuration reloaded|reload failed", process.output())

    before = len(outcomes())
    process.process.send_signal(signal.SIGHUP)
    return until(lambda: outcomes()[before:], "the reload", 60) == ["configuration reloaded"]


def children(gateway):
    """The exporters that a gateway runs."""
    found = []
    for child in psutil.Process(gateway.process.pid).children():
        with contextlib.suppress(psutil.Error):
            if child.cmdline()[-2:] == ["fairgate_sidecars", "exporter"]:
                found.append(child)
    return found


def obstruct(path):
    """Nothing can be written under `path` until it is unlinked. To readers it is empty."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to("nowhere")
    return path


def damage_spooled(gateway, prefix):
    """Changes the last byte of a waiting object whose key starts so, and returns that key."""

    def find():
        for path in sorted(gateway.config.parent.glob(".fairgate/spool/*/*/*.object")):
            with contextlib.suppress(FileNotFoundError):
                data = path.read_bytes()
                if (key := json.loads(data.partition(b"\n")[0])["key"]).startswith(prefix):
                    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
                    return key

    return until(find, f"{prefix} in the spool")


def lines_of(objects):
    return [json.loads(line) for body in objects for line in gzip.decompress(body).splitlines()]


def logged(folder):
    return lines_of(path.read_bytes() for path in sorted(folder.rglob("*.jsonl.gz")))


class Tap:
    """A relay to MinIO that can hold a request log's upload: in its body, or before its answer."""

    def __init__(self, minio):
        self.hold = None  # "body" or "answer"
        self.holding = threading.Event()
        self._target = ("127.0.0.1", int(minio.endpoint.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def stop(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(near,), daemon=True).start()

    def _relay(self, near):
        held = []

        def answer():
            with contextlib.suppress(OSError):
                while data := far.recv(65536):
                    if held == ["answer"] and b"HTTP/1.1 200" in data:
                        return self.holding.set()
                    near.sendall(data)
                near.shutdown(socket.SHUT_RDWR)

        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            threading.Thread(target=answer, daemon=True).start()
            while data := near.recv(65536):
                if self.hold and re.match(rb"PUT \S+/requests/", data):
                    held[:], self.hold = [self.hold], None
                elif held == ["body"]:
                    far.sendall(b"" if self.holding.is_set() else data[: len(data) // 2])
                    self.holding.set()
                    continue
                far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)
