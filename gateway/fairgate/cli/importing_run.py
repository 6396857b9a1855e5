"""Reads, converts, checks and only then writes."""

import os
import shlex
import tempfile
from pathlib import Path

import click

from fairgate.cli.configuration import DEFAULT_CONFIG, command_line, write_config
from fairgate.infra.config.diagnostics import ConfigError
from fairgate.infra.config.load import load_config
from fairgate.infra.config.schema import Config
from fairgate.toolkit.importing import litellm, llmgate
from fairgate.toolkit.importing.draft import MAX_MODELS, ORG, Draft, unused
from fairgate.toolkit.importing.source import Setting, read_document

_PRODUCTS = {
    "litellm": ("LiteLLM", litellm.MODELS, litellm.convert),
    "llmgate": ("LLMGate", llmgate.MODELS, llmgate.convert),
}
_HEAD = """\
# Imported from {title}. After a change, run `fairgate check-config`.
# Secrets are never written here: each *_file names a file, or "env:NAME".
# A comment above a block says where it came from. What was left out is listed at the end.
"""


def run(product: str, source: Path, output: Path) -> None:
    if os.path.lexists(output):
        raise click.ClickException(f"{output} already exists; name another file with -o")
    title, models, convert = _PRODUCTS[product]
    file = Setting(read_document(source))
    if not 0 < len(file[models].items()) <= MAX_MODELS:
        message = f"{source}: {title}'s file has `{models}`, with 1 to {MAX_MODELS:,} entries"
        raise click.ClickException(message)
    earlier = [path.name for path in output.parent.glob(".fairgate/imported*")]
    draft = Draft(f".fairgate/{unused('imported', earlier)}")
    convert(file, draft)
    report = _section("Not carried over", [*file.left_out()])
    if not draft.named("model"):
        raise click.ClickException("\n".join(["no model can be carried over", *report]))
    report += _section("Carried over with a difference", [*file.remarks()])
    body = "\n".join([_HEAD.format(title=title), *draft.lines(), ""])
    config = _checked(body)
    report += _next_steps(config, draft, output)
    text = body + "".join(f"# {line}\n" if line else "\n" for line in report)
    write_config(output, text, {name: value for value, name in draft.secrets.items()})
    click.echo("\n".join([f"Wrote {output}", *report]))


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", f"{title}:", *(f"  {line}" for line in lines)] if lines else []


def _checked(text: str) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, DEFAULT_CONFIG)).write_text(text, encoding="utf-8")
        try:
            return load_config(path, check_secrets=False).config
        except ConfigError as error:
            problems = "\n".join(f"  {each.message}" for each in error.diagnostics)
            raise click.ClickException(f"the result would not be valid:\n{problems}") from None


def _next_steps(config: Config, draft: Draft, output: Path) -> list[str]:
    commands = ["check-config", "serve", *draft.commands]
    offered = [model for model in config.model if model.class_ != "guard"]
    if any(model.is_hosted for model in offered):
        # A team gets a hosted model only by name.
        commands.append(f"teams models set {ORG} {shlex.join(model.name for model in offered)}")
    commands.append(f"keys create --team {ORG}")
    unpriced = [model.name for model in offered if model.is_hosted and model.cost is None]
    return [
        *_section("Hosted models that need a cost block, as Fairgate knows no prices", unpriced),
        *_section("Keys that were in the file, now with mode 0600", [*draft.secrets.values()]),
        *_section("Environment variables to set", sorted(draft.variables)),
        *_section("Next", [command_line(command, output) for command in commands]),
    ]
