"""Converts another gateway's file, and reports what was left out and what to do next."""

import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click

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


class Converted(NamedTuple):
    text: str  # the configuration, with the report in comments at its end
    secrets: dict[str, str]  # the content of each key file that it names
    report: list[str]


def convert(
    product: str, source: Path, folder: Path, command_line: Callable[[str], str]
) -> Converted:
    """Makes a checked configuration that is meant for `folder`, and writes nothing there.

    `command_line` spells out a `fairgate` command for the report's next steps.
    """
    title, models, fill = _PRODUCTS[product]
    file = Setting(read_document(source))
    if not 0 < len(file[models].items()) <= MAX_MODELS:
        message = f"{source}: {title}'s file has `{models}`, with 1 to {MAX_MODELS:,} entries"
        raise click.ClickException(message)
    earlier = [path.name for path in folder.glob(".fairgate/imported*")]
    draft = Draft(f".fairgate/{unused('imported', earlier)}")
    fill(file, draft)
    report = _section("Not carried over", [*file.left_out()])
    if not draft.named("model"):
        raise click.ClickException("\n".join(["no model can be carried over", *report]))
    report += _section("Carried over with a difference", [*file.remarks()])
    body = "\n".join([_HEAD.format(title=title), *draft.lines(), ""])
    config = _checked(body)
    report += _next_steps(config, draft, command_line)
    text = body + "".join(f"# {line}\n" if line else "\n" for line in report)
    return Converted(text, {name: value for value, name in draft.secrets.items()}, report)


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", f"{title}:", *(f"  {line}" for line in lines)] if lines else []


def _checked(text: str) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "gateway.hcl")).write_text(text, encoding="utf-8")
        try:
            return load_config(path, check_secrets=False).config
        except ConfigError as error:
            problems = "\n".join(f"  {each.message}" for each in error.diagnostics)
            raise click.ClickException(f"the result would not be valid:\n{problems}") from None


def _next_steps(config: Config, draft: Draft, command_line: Callable[[str], str]) -> list[str]:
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
        *_section("Next", [command_line(command) for command in commands]),
    ]
