"""Finding, loading and writing a configuration; `fairgate check-config` and `fairgate init`."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import click

from fairgate.cli.failures import explained
from fairgate.infra.config.diagnostics import counted
from fairgate.infra.config.schema import Config
from fairgate.infra.config.text import reason

DEFAULT_CONFIG = Path("gateway.hcl")
DEFAULT_STATE_DIR = Path(".fairgate")
_EXAMPLE_UPSTREAM = "http://127.0.0.1:8000"
_EXAMPLE_MODEL = "my-model"

config_option = click.option(
    "-c",
    "--config",
    "path",
    # The loader reports an unreadable file itself, in the form of every other diagnostic.
    type=click.Path(path_type=Path, readable=False),
    default=DEFAULT_CONFIG,
    show_default=True,
    help="The configuration file.",
)


def found_config() -> Path | None:
    """The default configuration, if it exists.

    A broken link counts, or the command would go on as for a gateway without a file.
    """
    return DEFAULT_CONFIG if os.path.lexists(DEFAULT_CONFIG) else None


def load_or_exit(path: Path, *, check_secrets: bool = True, of_sidecars: bool = False) -> Config:
    """Loads a configuration and prints its warnings, or prints its errors and exits with 1."""
    from fairgate.infra.config.diagnostics import ConfigError
    from fairgate.infra.config.load import load_config

    try:
        loaded = load_config(path, check_secrets=check_secrets, of_sidecars=of_sidecars)
    except ConfigError as error:
        advice = "" if os.path.lexists(path) else f"; `{command_line('init', path)}` writes one"
        click.echo(f"{error}{advice}", err=True)
        raise SystemExit(1) from None
    for warning in loaded.warnings:
        click.echo(str(warning), err=True)
    return loaded.config


@click.command("check-config")
@config_option
def check_config(path: Path) -> None:
    """Check a configuration and the secrets it names."""
    config = load_or_exit(path, of_sidecars=True)
    counts = {
        "organisation": len(config.org),
        "team": sum(len(org.team) or 1 for org in config.org),
        "pool": len(config.pool),
        "model": len(config.model),
        "upstream": sum(len(model.upstream) for model in config.model),
    }
    summary = ", ".join(counted(n, noun) for noun, n in counts.items())
    click.echo(f"{path}: OK ({summary})")


@click.command("init")
@config_option
@click.option("--upstream", metavar="URL", help=f"Where vLLM runs.  [default: {_EXAMPLE_UPSTREAM}]")
@click.option("--model", metavar="NAME", help="The name of the model that it serves.")
def init(path: Path, upstream: str | None, model: str | None) -> None:
    """Write a commented configuration, and make its secrets."""
    text = _starter_text(upstream, model)
    if os.path.lexists(path):
        raise click.ClickException(f"{path} already exists; edit it, or name another file with -c")
    made = write_config(path, text, {})
    click.echo(f"Wrote {path}")
    for key_file, is_new in made.items():
        click.echo(f"Made {key_file} (mode 0600)" if is_new else f"Kept {key_file}")
    click.echo(_next_steps(path, names_engine=upstream is not None and model is not None))


def _starter_text(upstream: str | None, model: str | None) -> str:
    from fairgate.infra.config.starter import starter_config
    from fairgate.infra.config.values import MODEL_NAME_RULE, is_model_name, parse_base_url

    try:
        base_url = parse_base_url(_EXAMPLE_UPSTREAM if upstream is None else upstream)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--upstream") from None
    if model is not None and not is_model_name(model):
        raise click.BadParameter(f"use {MODEL_NAME_RULE}", param_hint="--model")
    return starter_config(base_url, model or _EXAMPLE_MODEL)


def write_config(path: Path, text: str, secrets: Mapping[str, str]) -> dict[Path, bool]:
    """Writes a new configuration, the gateway's own keys, and `secrets` by their file names.

    Returns the paths of the gateway's keys, each with whether it was made now.
    """
    from fairgate.infra.config.secrets import SecretError, ensure_secret_file
    from fairgate.infra.config.starter import CACHE_SALT_KEY_FILE, MASTER_KEY_FILE

    own = path.parent / MASTER_KEY_FILE, path.parent / CACHE_SALT_KEY_FILE
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Secrets first: if they fail, no configuration is left to block the next attempt.
        with explained(SecretError):
            made = {key: ensure_secret_file(key) for key in own}
            for name, value in secrets.items():
                if not ensure_secret_file(path.parent / name, value.strip):
                    raise click.ClickException(f"{path.parent / name} already exists")
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {reason(error)}") from None
    return made


def _next_steps(path: Path, *, names_engine: bool) -> str:
    from fairgate.infra.config.starter import EXAMPLE_TEAM

    engine = "" if names_engine else "the model's name, its upstream, "
    return f"""
Next:
  1. In {path}, set {engine}the institutions and the pool's capacity.
  2. {command_line("check-config", path)}
  3. {command_line("serve", path)}
  4. From another terminal: {command_line("keys create", path)} --team {EXAMPLE_TEAM}"""


def command_line(verb: str, path: Path) -> str:
    """The command to suggest, with `-c` if the configuration is not the default one."""
    return f"fairgate {verb}" + ("" if path == DEFAULT_CONFIG else f" -c {shlex.quote(str(path))}")
