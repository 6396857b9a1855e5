"""Starts the simulated engine as a child process."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

COMMAND = [sys.executable, "-m", "fairgate", "engine"]


@dataclass(frozen=True)
class Engine:
    url: str
    process: subprocess.Popen


@contextmanager
def running_engine(*flags):
    """On leaving, checks that the engine stopped cleanly and had nothing more to say."""
    command = [*COMMAND, "--port", "0", "--exit-with-stdin", *flags]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as process:
        try:
            line = process.stdout.readline().decode()
            assert line.startswith("listening on http://127.0.0.1:"), line
            yield Engine(line.split()[-1], process)
            process.stdin.close()
            assert process.wait(30) == 0
            assert process.stdout.read().decode() == ""
        finally:
            process.kill()
