"""A child process with its descendants: started, metered and stopped as one."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

LINUX = sys.platform == "linux"
PR_SET_PDEATHSIG = 1
STOP_SECONDS = 5
# Nothing else is passed on: a proxy, database or licence variable would change what is measured.
INHERITED = ("PATH", "LANG", "LD_LIBRARY_PATH")


class ProcessTree:
    def __init__(self, command, folder, env):
        self._log = folder / "output.log"
        inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
        with self._log.open("wb") as log:
            self._child = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder,
                env=inherited | {"HOME": str(folder)} | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_die_with_parent if LINUX else None,
            )

    def running(self):
        return self._child.poll() is None

    def last_output(self):
        return self._log.read_text(errors="replace")[-2000:].strip()

    def cpu_seconds(self):
        """User and system time so far, of every thread and of children that have ended."""
        return self._total(_cpu_seconds)

    def resident_mb(self):
        return self._total(lambda process: process.memory_info().rss) / 1e6

    def stop(self):
        try:
            self._signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(STOP_SECONDS)
        finally:
            self._signal(signal.SIGKILL)
            self._child.wait()

    def _signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)

    def _total(self, read):
        root = psutil.Process(self._child.pid)
        total = read(root)
        for process in root.children(recursive=True):
            with suppress(psutil.NoSuchProcess, OSError):
                total += read(process)
        return total


def _cpu_seconds(process):
    times = process.cpu_times()
    # Linux rounds those times to 10 ms. The process's CPU clock (this is the id that
    # clock_getcpuclockid gives) holds the same sum in nanoseconds.
    own = time.clock_gettime(~process.pid << 3 | 2) if LINUX else times.user + times.system
    return own + times.children_user + times.children_system


def _die_with_parent():
    # For the one exit that runs no clean-up: the benchmark itself being killed.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
