"""The Dockerfile's build stage, run step by step in a folder, and the systemd units."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.processes import Process, client, write_config
from tests.system.deploy.tools import DEPLOY, ROOT, run, slow

UNITS = sorted((DEPLOY / "systemd").glob("*.service"))


def instructions():
    text = re.sub(r"(?m)^#.*\n|\\\n", "", (DEPLOY / "Dockerfile").read_text())
    return [line.split(" ", 1) for line in text.splitlines() if line]


def test_the_build_context_has_what_is_copied():
    kept = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    copies = [rest.split() for word, rest in instructions() if word == "COPY"]
    sources = [source for copy in copies if copy[0][0] != "-" for source in copy[:-1]]
    assert sorted(sources) == sorted(kept)


@pytest.fixture
def root():
    folder = servers.scratch_folder("image")
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@slow
@pytest.mark.timeout(1800)
def test_the_build_stage_gives_an_installation_that_works_read_only(root):
    (source := root / "src").mkdir()
    # The user that is not root must be able to reach the interpreter.
    python = servers.find_programs(["python3.12"], package="python=3.12")
    environment = os.environ | {"EXTRAS": "all", "PATH": f"{python}:{os.environ['PATH']}"}
    steps = instructions()
    first, second = (index for index, (word, _) in enumerate(steps) if word == "FROM")
    for word, rest in steps[first:second]:
        if word == "RUN":
            run("sh", "-c", rest.replace("/opt/", f"{root}/"), cwd=source, env=environment)
        elif word == "COPY":
            *origins, target = rest.split()
            (source / target).mkdir(parents=True, exist_ok=True)
            for origin in map(ROOT.joinpath, origins):
                run("cp", "-r", f"{origin}/." if origin.is_dir() else origin, source / target)
    shutil.rmtree(source)
    shutil.rmtree(root / "uv")

    (cache,) = (root / "fairgate").glob("lib/*/site-packages/hcl2/.lark_cache.bin")
    built = cache.stat().st_mtime_ns
    guardrail = 'guardrail "pii" {\n type = "pii"\n teams = ["a1"]\n}'
    config = write_config(root / "etc", guardrail + f'\nstate_dir = "{root}/state"')
    run("chmod", "-R", "a+rX", root / "etc")
    fairgate = root / "fairgate/bin/fairgate"
    run(fairgate, "check-config", "-c", config)
    assert cache.stat().st_mtime_ns == built, "the grammar was built again"
    options = {"env": {}, "cwd": root, **servers.unprivileged()}
    gateway = Process([fairgate, "serve", "-c", config], root / "log", **options)
    try:
        assert client(gateway.wait_for_url()).get("/readyz").status_code == 200
    finally:
        assert gateway.stop() == 0


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_systemd_accepts_the_unit_and_finds_it_hardened(unit, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    text = unit.read_text().replace("/opt/fairgate/bin", str(Path(sys.executable).parent))
    (copy := tmp_path / unit.name.replace("@", "@exporter")).write_text(text)
    run("sh", "-c", f"! systemd-analyze verify {shlex.quote(str(copy))} 2>&1 | grep fairgate")
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", copy)
