"""Writes the manual's tables of admin routes, commands and a key's fields, from the operations.

Run `python -m tests.system.docs.operation_tables` after changing `fairgate.wire.admin`.
"""

import re
from functools import reduce
from pathlib import Path

import click

from fairgate.cli import main
from fairgate.tenancy.access import PERMISSIONS
from fairgate.wire.admin.catalog import OPERATIONS
from fairgate.wire.admin.keys import CREATE_KEY

DOCS = Path(__file__).parents[3] / "docs"
PAGES = ("administration.md", "cli.md")

# Every admin command has these, and the page explains them once.
_COMMON = {"url", "token_file", "ca_file", "config", "state_dir", "timeout", "out", "yes"}
_TABLE = re.compile(r"(?ms)^(<!-- generated: ([\w ]+) -->\n).*?^(<!-- end -->)")


def command_named(name):
    return reduce(lambda group, word: group.commands[word], name.split(), main)


def updated(page):
    """Returns the page's text with its generated tables as they should be."""
    tables = {"routes": _routes, "key fields": _key_fields, "commands": _commands}

    def fill(found):
        heading, *rows = tables[found[2]]()
        lines = [f"| {' | '.join(row)} |" for row in (heading, *rows)]
        lines.insert(1, "|---" * len(heading) + "|")
        text = "\n".join(lines).replace(f"]({page}#", "](#")
        return f"{found[1]}{text}\n{found[3]}"

    return _TABLE.sub(fill, (DOCS / page).read_text("utf-8"))


def _routes():
    yield "Route", "Does", "Takes", "Who"
    for operation in OPERATIONS:
        parts = {name: "ID" if name.endswith("_id") else name.upper() for name in operation.parts}
        route = f"{operation.method} {operation.path.removeprefix('/admin').format(**parts)}"
        names = ", ".join(f"`{each.name}`" for each in operation.fields if not each.paging)
        takes = f"body: {names}" if operation.body else names
        unscoped = (
            "proxy roles" if operation.needs in PERMISSIONS["proxy_viewer"] else "proxy admins"
        )
        does = _linked(operation.summary, operation.see)
        yield f"`{route}`", does, takes, operation.scoped_to or unscoped


def _key_fields():
    yield "Field", "Default", "Meaning"
    for field in CREATE_KEY.fields:
        default = "none" if field.default in (None, "", ()) else f"`{field.default}`"
        meaning = _with_see(field.description or field.title, field.see)
        yield f"`{field.name}`", "required" if field.required else default, meaning


def _commands():
    yield "Command", "Does", "Options"
    for operation in OPERATIONS:
        for declared in operation.commands:
            usage, optional = [declared.name], []
            for each in command_named(declared.name).params:
                if isinstance(each, click.Argument):
                    usage.append(each.human_readable_name + "…" * (each.nargs < 0))
                elif each.required:
                    usage.append(f"{each.opts[0]} {each.metavar}")
                elif each.name not in _COMMON:
                    optional.append(f"`{each.opts[0]}`")
            does = _linked(declared.help.partition("\n")[0], operation.see)
            yield f"`{' '.join(usage)}`", does, ", ".join(optional)


def _linked(sentence, target):
    """The first word, which is the verb, leads to the page that explains it."""
    verb, _, rest = sentence.removesuffix(".").replace("*", r"\*").partition(" ")
    return f"[{verb}]({target}) {rest}" if target else f"{verb} {rest}"


def _with_see(sentence, target):
    sentence = sentence.removesuffix(".")
    topic = target.rpartition("#")[2].removesuffix(".md").replace("-", " ")
    return f"{sentence}; see [{topic}]({target})" if target else sentence


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(updated(name), "utf-8")
