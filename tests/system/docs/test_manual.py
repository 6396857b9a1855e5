"""What the README and docs/ refer to must exist, and every command must be listed."""

import re
from pathlib import Path

import click
import pytest

from fairgate.cli import main

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them. A repeated heading's numbered anchor is too fragile to link to."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# A key's `use`\n```\n# Code\n```\n[1](#a-keys-use) [2](a.md#code) ![3](b.png)"
    )
    assert list(broken_links(page)) == ["a.md#code", "b.png"]


def test_the_recipes_that_pages_name_exist():
    recipes = set(re.findall(r"(?m)^([\w-]+).*:(?: [\w ]+)?$", (ROOT / "Justfile").read_text()))
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    assert (
        set(re.findall(r"(?m)(?:`|^\$ |uv run |^(?=just \w+-))just ([a-z][\w-]*)", text)) <= recipes
    )


def test_every_command_is_on_the_page_of_commands():
    def lines(group, before=""):
        for name, command in group.commands.items():
            if isinstance(command, click.Group):
                yield from lines(command, f"{before}{name} ")
            elif not command.hidden:
                yield before + name

    page = (ROOT / "docs" / "cli.md").read_text("utf-8")
    assert [line for line in lines(main) if not re.search(f"`{line}[` ]", page)] == []
