"""What a run needs around it: sockets, a folder, and a way out that stops its children."""

import resource
import signal
import sys
import tempfile
from contextlib import contextmanager

from .failure import BenchFailure
from .targets import ROOT

OPEN_FILES = 12_000


@contextmanager
def benchmarking():
    """Exits with 2 if the run fails."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
    # Unwind as for Ctrl-C, so that the children are stopped.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except BenchFailure as failure:
        print(f"\nFailed: {failure}", *getattr(failure, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2)


def scratch_folder():
    # Not the system's temporary folder: that is often in memory, where a journal costs less.
    tools = ROOT / ".tools"
    tools.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="bench-run-", dir=tools)
