"""The real Claude Code and Codex CLI, set up with the lines that the product prints."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from fairgate.admin.console import snippets
from tests.support import node
from tests.support.scripted import http_answer, send

WANTED = bool(os.environ.get("FAIRGATE_TEST_AGENTS"))
only_on_request = pytest.mark.skipif(not WANTED, reason="run `just test-agents`")
DOCS = Path(__file__).parents[2] / "docs"


class Agent:
    """One user's empty home and working folder."""

    quiet = ()

    def __init__(self, lab, url, key):
        self.url, self.key = url, key
        self.home, self.folder = lab.path("home"), lab.path("work")
        (self.home / "bin").mkdir(parents=True)
        self.folder.mkdir()
        launcher = self.home / "bin" / self.name
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join(self.command())} "$@"\n')
        launcher.chmod(0o755)
        # Whatever is not meant for the gateway ends here, and fails the test.
        self.elsewhere = lab.scripted()
        self.elsewhere.always(send(http_answer(403, b"")))

    def shell(self, line):
        env = {
            "HOME": str(self.home),
            "TMPDIR": str(self.folder),
            "PATH": f"{self.home}/bin:/usr/bin:/bin",
            "FAIRGATE_KEY": self.key,
            "DO_NOT_TRACK": "1",
            "NO_PROXY": "127.0.0.1",
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), self.elsewhere.url),
            **dict.fromkeys(self.quiet, "1"),
        }
        done = subprocess.run(
            ["/bin/sh", "-c", line],
            cwd=self.folder,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        assert [seen.path for seen in self.elsewhere.seen] == []
        return done.stdout

    def connect_tools(self):
        line = re.search(rf"(?m)^{self.name} mcp add .*", (DOCS / "mcp.md").read_text())[0]
        self.shell(line.replace("https://llm.example.org", self.url))

    def ask(self, model, prompt, *, again=False):
        """Its last message. With `again`, the last conversation goes on."""
        line = self.snippet(self.url, self.key, model)
        return self.shell(f"{line} {self.options(again)} {shlex.quote(prompt)}").strip()


class ClaudeCode(Agent):
    name, path = "claude", "/v1/messages"
    snippet = staticmethod(snippets.claude_code)
    quiet = (
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
        "DISABLE_AUTOUPDATER",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_TELEMETRY",
    )

    def command(self):
        # Without its install script, the package starts through this wrapper.
        runtime, program = node._installed("@anthropic-ai/claude-code@2.1.358", "claude")
        return [runtime, str(Path(program).resolve().parents[1] / "cli-wrapper.cjs")]

    def options(self, again):
        return f"--allowedTools=Write,mcp__fairgate --print {'--continue' * again}"

    def writing(self, name, text):
        return "Write", {"file_path": str(self.folder / name), "content": text}


class Codex(Agent):
    name, path = "codex", "/v1/responses"
    snippet = staticmethod(snippets.codex)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        (self.home / ".codex").mkdir()
        (self.home / ".codex" / "config.toml").write_text(
            "check_for_update_on_startup = false\n"
            "analytics.enabled = false\nfeedback.enabled = false\n"
            "features.plugins = false\nfeatures.apps = false\n"
        )

    def command(self):
        return node._installed("@openai/codex@0.177.3", "codex")

    def options(self, again):
        return f"exec --skip-git-repo-check --sandbox workspace-write {'resume --last' * again}"

    def writing(self, name, text):
        return "exec_command", {"cmd": f"printf %s {shlex.quote(text)} > {name}"}


AGENTS = {agent.name: agent for agent in (ClaudeCode, Codex)}
