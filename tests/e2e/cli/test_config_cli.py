import gc
import json
import re
import stat
import subprocess
import sys
from decimal import Decimal

import pytest
from click.testing import CliRunner

from fairgate.cli import main, quickstart
from fairgate.infra.config.load import load_config
from tests.support.scripted import http_answer


@pytest.fixture
def fairgate(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "fairgate", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run


def test_what_init_writes_passes_the_check(fairgate, tmp_path):
    made = fairgate("init")
    assert made.returncode == 0, made.stderr
    assert "fairgate serve" in made.stdout
    for name in ("master.key", "cache-salt.key"):
        key = tmp_path / ".fairgate" / name
        assert stat.S_IMODE(key.stat().st_mode) == 0o600
        assert key.read_text().strip() not in made.stdout

    checked = fairgate("check-config")
    summary = "gateway.hcl: OK (2 organisations, 2 teams, 1 pool, 1 model, 1 upstream)\n"
    assert (checked.returncode, checked.stdout, checked.stderr) == (0, summary, "")


def test_init_fills_in_the_upstream_and_the_model(fairgate, tmp_path):
    name = 'Org/é "1" \\ ${x} $${y} %{z}'
    made = fairgate("init", "-c", "a b/g.hcl", "--upstream", "http://gpu:9/v1", "--model", name)
    assert "fairgate serve -c 'a b/g.hcl'" in made.stdout
    assert "fairgate keys create -c 'a b/g.hcl' --team lab-a" in made.stdout
    config = load_config(tmp_path / "a b" / "g.hcl").config
    assert (config.model[0].name, config.model[0].upstream[0].base_url) == (name, "http://gpu:9")
    assert [org.share for org in config.org] == [Decimal("0.8125"), Decimal("0.1875")]


def test_the_settings_that_init_comments_out_are_valid(fairgate, tmp_path):
    fairgate("init")
    path = tmp_path / "gateway.hcl"
    path.write_text(re.sub(r"# (?=\w+ (?:\S+ )?\{| *\w+ += |\})", "", path.read_text()))
    config = load_config(path, check_secrets=False).config
    assert (config.store.kind, config.tls.key_file.name) == ("postgres", "privkey.pem")
    assert all((config.cache, config.guardrail, config.audit.signing_key_file))


def test_init_overwrites_nothing(fairgate, tmp_path):
    fairgate("init")
    files = [tmp_path / "gateway.hcl", *(tmp_path / ".fairgate").iterdir()]
    before = [file.read_bytes() for file in files]

    again = fairgate("init", "--model", "other")
    assert again.returncode == 1
    assert "already exists" in again.stderr
    assert "Kept .fairgate/master.key" in fairgate("init", "-c", "second.hcl").stdout
    assert [file.read_bytes() for file in files] == before


@pytest.mark.parametrize("option", [("--upstream", "http://me:hunter2@gpu"), ("--model", "a\nb")])
def test_init_refuses_a_bad_option_before_writing(fairgate, tmp_path, option):
    result = fairgate("init", *option)
    assert result.returncode == 2
    assert option[0] in result.stderr
    assert "hunter2" not in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_init_where_it_cannot_write(fairgate, tmp_path):
    (tmp_path / ".fairgate").touch()
    result = fairgate("init")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: cannot create .fairgate/master.key")
    assert not (tmp_path / "gateway.hcl").exists()


def test_errors_go_to_stderr_one_per_line(fairgate, tmp_path):
    (tmp_path / "bad.hcl").write_text('cache_isolation = "none"\nretrys = 1\n')
    result = fairgate("check-config", "--config", "bad.hcl")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines() == [
        "bad.hcl:1:1: master_key_file is required at the top level",
        'bad.hcl:2:1: unknown setting "retrys" at the top level; did you mean "retries"?',
    ]


def test_warnings_do_not_fail_the_check(fairgate, tmp_path):
    (tmp_path / "master.key").write_text("m" * 32)
    (tmp_path / "gateway.hcl").write_text('cache_isolation="none"\nmaster_key_file="master.key"')
    result = fairgate("check-config")
    assert result.returncode == 0
    assert result.stderr.startswith("gateway.hcl:1:1: warning: no model")


def test_a_team_that_is_implied_counts(tmp_path):
    (tmp_path / "key").write_text("m" * 32)
    (path := tmp_path / "g.hcl").write_text(
        'cache_isolation="none"\nmaster_key_file="key"\norg a {}'
    )
    assert (
        "1 organisation, 1 team," in CliRunner().invoke(main, ["check-config", "-c", path]).stdout
    )


@pytest.mark.parametrize("command", ["serve", "export"])
def test_a_broken_link_is_not_taken_for_no_file(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(quickstart, "USUAL_URLS", ())
    monkeypatch.setattr(gc, "set_threshold", lambda _: None)  # this process must keep its own
    (tmp_path / "gateway.hcl").symlink_to("unmounted/gateway.hcl")
    assert "gateway.hcl:1:1: cannot read" in CliRunner().invoke(main, [command]).stderr


def test_without_a_file_only_what_every_server_can_do_is_offered(lab):
    servers = lab.scripted(), lab.scripted()
    for server, window in zip(servers, (4096, 8192), strict=True):
        cards = [{"id": id_, "owned_by": "vllm", "max_model_len": window} for id_ in ("m", "\x1b")]
        server.gets["/v1/models"] = http_answer(200, json.dumps({"data": cards}).encode())
    config = quickstart.configure([each.url for each in servers], None, None, lab.path("state"))
    assert [(model.name, model.context_window) for model in config.model] == [("m", 4096)]


def test_a_missing_file_points_to_init(fairgate):
    result = fairgate("check-config")
    assert result.returncode == 1
    assert result.stderr.endswith("no such file or directory; `fairgate init` writes one\n")
