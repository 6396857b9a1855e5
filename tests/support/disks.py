"""Two ways to take a gateway's disk away: a small file system, and a limit on its files' size."""

import contextlib
import os
import resource
import subprocess
import threading
from pathlib import Path

from tests.support import servers
from tests.support.processes import Gateway


class SmallDisk:
    """A tmpfs at `path`, in a mount namespace that gateways of the class `gateway` enter."""

    def __init__(self, path):
        self.path = path
        path.mkdir()
        mount = 'mount -t tmpfs -o size=16m,mode=700 none "$0" && echo mounted && exec cat'
        rights = ["--map-root-user"] if os.geteuid() else []
        self._holder = subprocess.Popen(
            ["env", "unshare", *rights, "--mount", "sh", "-c", mount, str(path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            self.stop()
            servers.unavailable("`unshare` cannot mount a tmpfs here")
        rights = ["--user", "--preserve-credentials"] if os.geteuid() else []
        wrapper = ["nsenter", f"--target={self._holder.pid}", *rights, "--mount", "--wd=."]
        self.gateway = type("OnSmallDisk", (Gateway,), {"wrapper": wrapper})

    def stop(self):
        self._holder.communicate()

    @contextlib.contextmanager
    def full(self):
        """Takes whatever the gateway frees, too."""
        filler, stop = Path(f"/proc/{self._holder.pid}/root{self.path}/filler"), threading.Event()

        def fill():
            with contextlib.suppress(OSError):
                while file.write(bytes(1 << 20)):
                    pass

        def keep_full():
            while not stop.wait(0.005):
                fill()

        with filler.open("wb", buffering=0) as file:
            fill()
            thread = threading.Thread(target=keep_full)
            thread.start()
            try:
                yield
            finally:
                stop.set()
                thread.join()
                filler.unlink()


# A gateway's log goes through `cat`, which `no_room` does not limit.
PIPED_LOG = ("bash", "-c", 'exec "$@" > >(cat) 2>&1', "bash")


@contextlib.contextmanager
def no_room(*pids):
    """Makes every write of these processes to a file fail. It needs no special rights."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    for pid in pids:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, hard))
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (soft, hard))
