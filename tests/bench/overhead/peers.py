"""vllm-router and LiteLLM, each in its own environment: one worker, quiet, on loopback, offline.

Before moving a pin, read the new version's defaults for listeners and remote look-ups.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from . import answers
from .failure import BenchFailure
from .targets import ALIAS, ROOT, UPSTREAM_KEY, Target, free_port

PINS = Path(__file__).with_name("pins")
INSTALL_SECONDS = 600
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LITELLM_ENV = {
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOG": "ERROR",
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "true",
    "LITELLM_LOCAL_BLOG_POSTS": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "true",
    # Its check for a newer release is made for the admin pages only.
    "DISABLE_ADMIN_UI": "true",
}


class Peer(Target):
    @property
    def environment(self):
        return ROOT / ".tools" / f"bench-{self.name}"

    def install(self):
        pins = PINS / f"{self.name}.txt"
        # Copied last, so that an interrupted installation is made again.
        installed = self.environment / "pins.txt"
        if not installed.exists() or installed.read_text() != pins.read_text():
            print(f"installing {self.name} in {self.environment}", file=sys.stderr)
            _uv("venv", "--clear", "--python", sys.executable, self.environment)
            # Without bytecode, the first run would count compiling as time to ready.
            _uv("pip", "sync", "--compile-bytecode", "--python", self.environment, pins)
            shutil.copyfile(pins, installed)
        return re.search(rf"^{self.name}==(\S+)", pins.read_text(), re.MULTILINE)[1]

    def command(self, options):
        words = [word for option in options.items() for word in option]
        return [self.environment / "bin" / self.name, *words]


class VllmRouter(Peer):
    name = "vllm-router"

    def configure(self, upstream):
        options = {
            "--host": "127.0.0.1",
            "--port": self.port,
            "--prometheus-host": "127.0.0.1",
            "--prometheus-port": free_port(),
            "--worker-urls": upstream,
            # The default policy indexes prompts, which is wasted work with one upstream.
            "--policy": "round_robin",
            "--log-level": "error",
        }
        # One worker thread, like the others' one event loop. It also costs less CPU than several.
        return self.command(options), OFFLINE | {"TOKIO_WORKER_THREADS": "1"}


class LiteLlm(Peer):
    """Checks its master key and prices each call, but has no database to record it in."""

    name = "litellm"
    ready_path = "/health/readiness"
    model = ALIAS

    def configure(self, upstream):
        self.key = f"sk-{secrets.token_hex(24)}"
        path = self.folder / "config.yaml"
        path.write_text(json.dumps(self._config(upstream)))
        options = {"--host": "127.0.0.1", "--port": self.port, "--num_workers": 1, "--config": path}
        return self.command(options), OFFLINE | LITELLM_ENV

    def _config(self, upstream):
        deployment = {
            "model": f"hosted_vllm/{answers.MODEL}",
            "api_base": f"{upstream}/v1",
            "api_key": UPSTREAM_KEY,
            # With fewer digits these would be written as 2e-08, which YAML reads as text.
            "input_cost_per_token": 2.5e-08,
            "output_cost_per_token": 2.5e-07,
        }
        return {
            "model_list": [{"model_name": ALIAS, "litellm_params": deployment}],
            "general_settings": {"master_key": self.key},
            "litellm_settings": {"disable_hf_tokenizer_download": True},
        }


def _uv(*arguments):
    # `uv run` names itself in UV, even when it is not on the path.
    uv = os.environ.get("UV") or shutil.which("uv")
    if not uv:
        raise BenchFailure("the peers are installed with uv: run `pip install uv` first")
    try:
        subprocess.run([uv, "--quiet", *arguments], check=True, timeout=INSTALL_SECONDS)
    except subprocess.SubprocessError as error:
        raise BenchFailure(f"could not install a peer: {error}") from error
