"""The programs that judge the files in deploy/, installed when they are first needed."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import servers

ROOT = Path(__file__).resolve().parents[3]
DEPLOY = ROOT / "deploy"

slow = pytest.mark.skipif(
    not os.environ.get("FAIRGATE_TEST_DEPLOY"), reason="run by `just check-deploy`"
)


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def from_conda(name, package):
    return servers.find_programs([name], package=package) / name


def promtool():
    """conda-forge's Prometheus lacks it."""
    download = "apt-get download prometheus || { apt-get update && apt-get download prometheus; }"
    return _installed("promtool", "usr/bin", f"{download} && dpkg -x *.deb . && rm *.deb")


def kubernetes_validate():
    script = f"'{sys.executable}' -m venv . && bin/pip install --quiet kubernetes-validate"
    return _installed("kubernetes-validate", "bin", script)


def _installed(name, within, script):
    if on_path := shutil.which(name):
        return on_path
    folder = servers.TOOLS / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".installed").exists():
            done = subprocess.run(["sh", "-c", script], cwd=folder, capture_output=True, text=True)
            if done.returncode:
                servers.unavailable(f"{name} could not be installed: {done.stderr[-500:]}")
            (folder / ".installed").touch()
    return folder / within / name
