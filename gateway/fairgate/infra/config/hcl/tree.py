"""python-hcl2's parse tree, and its syntax errors in plain words."""

from typing import TypeAlias

from hcl2.api import parses_to_tree
from lark import Token, Tree, UnexpectedInput

from fairgate.infra.config.hcl.nodes import Malformed

Node: TypeAlias = Tree[Token]


def parse_tree(outline: str) -> Node:
    """The top-level body. Raises Malformed."""
    try:
        return branches(parses_to_tree(outline))[0]
    except UnexpectedInput as error:
        raise _explain(error, outline) from None


def branches(node: Node) -> list[Node]:
    """The children that carry meaning: no punctuation, no line breaks."""
    return [
        child
        for child in node.children
        if isinstance(child, Tree) and child.data != "new_line_or_comment"
    ]


def word(node: Node) -> str:
    """The token of a name, number or operator. An operator can come with a line break."""
    return str(node.children[0]).strip()


def start_of(node: Node) -> int:
    return node.meta.start_pos


def follows(outline: str, previous: Node, node: Node, separators: tuple[str, ...]) -> bool:
    """Whether one of the separators comes just before `node`. The grammar demands none."""
    return outline[start_of(previous) : start_of(node)].rstrip(" \t").endswith(separators)


def _explain(error: UnexpectedInput, outline: str) -> Malformed:
    token = getattr(error, "token", None)
    expected = set(getattr(error, "expected", None) or ())
    at = len(outline) if token is not None and token.type == "$END" else error.pos_in_stream or 0
    before = outline[:at].rstrip()
    rest = outline[at:].lstrip(" \t")
    if expected == {"LBRACE"} or {"EQ", "LBRACE"} <= expected:
        # The parser looks past line breaks for the brace, but the mistake is on the name's line.
        return Malformed(len(before), 'expected "=" and a value, or "{" to start a block')
    at = len(outline) - len(rest)
    if "INT_LITERAL" in expected and "DBLQUOTE" in expected:
        return Malformed(at, "expected a value: a number, true, false, a list or a quoted string")
    return Malformed(at, _unexpected(rest[:1], expected))


def _unexpected(char: str, expected: set[str]) -> str:
    # Only punctuation is repeated: a word could be a secret.
    if char == ",":
        return 'unexpected ",": each setting takes its own line, and decimals are written 0.5'
    if char == "=":
        return 'unexpected "=": each setting is written name = value, on its own line'
    if char in ("", "\n"):
        return "the line ends too early"
    if char.isalnum() or char in '_"':
        if {"COMMA", "RSQB"} <= expected:
            return "unexpected text; the items of a list are separated by commas"
        return "unexpected text; each setting is written name = value, on its own line"
    return f'unexpected "{char}"; a setting is written name = value, with text in double quotes'
