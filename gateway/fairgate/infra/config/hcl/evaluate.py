"""Evaluates constant expressions. There is no context: no variables and no functions.

A method returns None after reporting an error. Its caller goes on to the sibling expressions, so
that their errors are found too, and then returns None without a further message.

The literal text of quoted strings and heredocs, around their interpolations.
"""

import re
from collections.abc import Callable
from fractions import Fraction

from fairgate.infra.config.diagnostics import Report, quote
from fairgate.infra.config.hcl import arithmetic
from fairgate.infra.config.hcl.arithmetic import as_decimal
from fairgate.infra.config.hcl.nodes import Data, Malformed, Value, describe
from fairgate.infra.config.hcl.outline import number_at
from fairgate.infra.config.hcl.tree import Node, branches, follows, start_of, word

Span = tuple[int, int]

_IN_HEREDOC = re.compile(r"\$\$\{|%%\{|%\{")
_IN_QUOTES = re.compile(rf"\\(?:u[0-9A-Fa-f]{{4}}|U[0-9A-Fa-f]{{8}}|.)|{_IN_HEREDOC.pattern}")
_ESCAPES = {
    r"\n": "\n",
    r"\r": "\r",
    r"\t": "\t",
    r"\"": '"',
    "\\\\": "\\",
    "$${": "${",
    "%%{": "%{",
}


def literal_parts(text: str, whole: Span, holes: list[Span], report: Report) -> list[str] | None:
    """The text before, between and after the interpolations; None after reporting an error."""
    start, end = whole
    is_heredoc = text[start] == "<"
    if is_heredoc:
        first, last = text.index("\n", start) + 1, text.rindex("\n", start, end) + 1
    else:
        first, last = start + 1, end - 1
    edges = [first, *(edge for hole in holes for edge in hole), last]
    errors = len(report.errors)
    parts = [
        _unescape(text[left:right], left, _IN_HEREDOC if is_heredoc else _IN_QUOTES, report)
        for left, right in zip(edges[::2], edges[1::2], strict=True)
    ]
    if len(report.errors) > errors:
        return None
    if text.startswith("<<-", start):
        parts = _dedent(parts)
    for index, (left, right) in enumerate(holes):
        if text.startswith("${~", left):
            parts[index] = parts[index].rstrip()
        if text.endswith("~}", left, right):
            parts[index + 1] = parts[index + 1].lstrip()
    return parts


def as_text(data: Data) -> str:
    """What an interpolated value, or an object's key, reads as. Raises ValueError."""
    match data:
        case str():
            return data
        case bool():
            return "true" if data else "false"
        case Fraction():
            return f"{as_decimal(data):f}"
    raise ValueError(f"expected a string, a number or a boolean, found {describe(data)}")


def _unescape(part: str, at: int, escapes: re.Pattern[str], report: Report) -> str:
    seen_directive = False

    def replace(match: re.Match[str]) -> str:
        nonlocal seen_directive
        try:
            return _meaning(match[0])
        except ValueError as error:
            # One message covers an `if` and its `endif`.
            if not seen_directive:
                report.error(at + match.start(), str(error))
            seen_directive |= match[0] == "%{"
            return ""

    return escapes.sub(replace, part)


def _meaning(escape: str) -> str:
    if escape in _ESCAPES:
        return _ESCAPES[escape]
    if escape == "%{":
        raise ValueError("Template directives not allowed; a literal %{ is written %%{")
    if len(escape) == 2:
        known = r"\n, \r, \t, \", \\ for a backslash, \uXXXX and \UXXXXXXXX"
        raise ValueError(f"invalid escape sequence; the escapes are {known}")
    code = int(escape[2:], 16)
    if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise ValueError("invalid escape sequence: no Unicode character has this number")
    return chr(code)


def _dedent(parts: list[str]) -> list[str]:
    # NUL stands for an interpolation: a file with one is refused, and heredocs have no escapes.
    lines = "\0".join(parts).split("\n")
    indents = [len(line) - len(line.lstrip(" \t")) for line in lines if line.strip(" \t")]
    margin = min(indents, default=0)
    return "\n".join(line[margin:] for line in lines).split("\0")


# Brackets are bounded already; this bounds chains such as 1 + 1 + 1, which nest without any.
MAX_OPERATIONS = 100

_KEYWORDS: dict[str, Data] = {"true": True, "false": False, "null": None}
_SPLAT = "Splat expressions not allowed"
_FOR = "For expressions not allowed: write the items out"
_REFUSED = {
    "function_call": "Function calls not allowed: a value must be a constant",
    "attr_splat_expr_term": _SPLAT,
    "full_splat_expr_term": _SPLAT,
    "for_tuple_expr": _FOR,
    "for_object_expr": _FOR,
}


class Evaluator:
    def __init__(self, text: str, outline: str, report: Report) -> None:
        self._text = text
        self._outline = outline
        self._report = report
        self._depth = 0
        self._rules: dict[str, Callable[[Node], Value | None]] = {
            "int_lit": self._number,
            "float_lit": self._number,
            "literal_value": self._keyword,
            "identifier": self._variable,
            "string": self._template,
            "tuple": self._list,
            "object": self._object,
            "unary_op": self._unary,
            "binary_op": self._binary,
            "conditional": self._conditional,
            "index_expr_term": self._index,
            "get_attr_expr_term": self._index,
        }

    def evaluate(self, node: Node) -> Value | None:
        while node.data == "expr_term":
            node = branches(node)[0]
        if node.data not in self._rules:
            self._report.error(start_of(node), _REFUSED.get(node.data, "unsupported expression"))
            return None
        if self._depth > MAX_OPERATIONS:
            message = f"the expression chains more than {MAX_OPERATIONS} operations"
            raise Malformed(start_of(node), message)
        self._depth += 1
        value = self._rules[node.data](node)
        self._depth -= 1
        return value

    def _apply(
        self, at: int, function: Callable[..., Data], *operands: Value | None
    ) -> Value | None:
        data = [operand.data for operand in operands if operand is not None]
        if len(data) < len(operands):
            return None
        try:
            return Value(at, function(*data))
        except ValueError as error:
            self._report.error(at, str(error))
            return None

    def _number(self, node: Node) -> Value | None:
        start = start_of(node)
        return self._apply(start, lambda: arithmetic.as_number(number_at(self._text, start)))

    def _keyword(self, node: Node) -> Value:
        return Value(start_of(node), _KEYWORDS[word(node)])

    def _variable(self, node: Node) -> None:
        # The name is not repeated: it could be a key that was pasted without quotes.
        keyword = word(node).lower()
        advice = f'did you mean "{keyword}"?' if keyword in _KEYWORDS else "text needs quotes"
        if self._outline.endswith("${", 0, start_of(node)):
            advice = "a literal ${ is written $${"
        self._report.error(start_of(node), f"Variables not allowed; {advice}")

    def _template(self, node: Node) -> Value | None:
        holes = interpolations(node)
        parts = literal_parts(self._text, _span(node), list(map(_span, holes)), self._report)
        values = [self.evaluate(branches(hole)[0]) for hole in holes]
        if parts == ["", ""] and values[0] and isinstance(values[0].data, list | dict | None):
            return values[0]
        texts = [value and self._apply(value.at, as_text, value) for value in values]
        if parts is None:
            return None

        def join(*inserts: str) -> str:
            return "".join(a + b for a, b in zip(parts, (*inserts, ""), strict=True))

        return self._apply(start_of(node), join, *texts)

    def _list(self, node: Node) -> Value | None:
        items = [self.evaluate(child) for child in branches(node)]
        return Value(start_of(node), list(filter(None, items))) if all(items) else None

    def _object(self, node: Node) -> Value | None:
        errors = len(self._report.errors)
        members: dict[str, Value | None] = {}
        elements = branches(node)
        for index, element in enumerate(elements):
            if index and not follows(self._outline, elements[index - 1], element, ("\n", ",")):
                self._report.error(start_of(element), "expected a comma or a new line before this")
            key_node, value_node = branches(element)
            key, value = self._key(branches(key_node)[0]), self.evaluate(value_node)
            if key is None:
                continue
            if key in members:
                self._report.error(start_of(element), f"duplicate key {quote(key)}")
            members[key] = value
        if len(self._report.errors) > errors:
            return None
        return Value(start_of(node), {key: value for key, value in members.items() if value})

    def _key(self, node: Node) -> str | None:
        bare = branches(node)[0] if node.data == "expr_term" else node
        if bare.data in ("identifier", "keyword", "literal_value"):
            return word(bare)
        key = self._apply(start_of(node), as_text, self.evaluate(node))
        return None if key is None else str(key.data)

    def _unary(self, node: Node) -> Value | None:
        symbol = Value(start_of(node), word(node))
        return self._apply(symbol.at, arithmetic.unary, symbol, self.evaluate(branches(node)[0]))

    def _binary(self, node: Node) -> Value | None:
        left, term = branches(node)
        operator, right = branches(term)
        symbol = Value(start_of(operator), word(operator))
        operands = self.evaluate(left), self.evaluate(right)
        return self._apply(start_of(node), arithmetic.binary, symbol, *operands)

    def _conditional(self, node: Node) -> Value | None:
        # Both results are evaluated, so that a variable cannot hide in the one not chosen.
        operands = [self.evaluate(child) for child in branches(node)]
        return self._apply(start_of(node), _choose, *operands)

    def _index(self, node: Node) -> Value | None:
        collection_node, step = branches(node)
        collection = self.evaluate(collection_node)
        key: Value | None
        if step.data == "braces_index":
            key = self.evaluate(branches(step)[0])
        else:
            name = word(branches(step)[0]) if step.data == "get_attr" else str(step.children[1])
            key = Value(start_of(step), name)
        return self._apply(start_of(node), _look_up, collection, key)


def interpolations(string: Node) -> list[Node]:
    return [inner for part in branches(string) for inner in branches(part)]


def _span(node: Node) -> Span:
    return node.meta.start_pos, node.meta.end_pos


def _choose(condition: Data, if_true: Data, if_false: Data) -> Data:
    return if_true if arithmetic.as_bool(condition) else if_false


def _look_up(collection: Data, key: Data) -> Data:
    if isinstance(collection, dict):
        if as_text(key) not in collection:
            raise ValueError("the object has no such key")
        return collection[as_text(key)].data
    if isinstance(collection, list):
        index = arithmetic.as_number(key)
        if index.denominator != 1 or not 0 <= index < len(collection):
            raise ValueError("the list has no such index")
        return collection[int(index)].data
    raise ValueError(f"{describe(collection)} has no items; text needs double quotes")
