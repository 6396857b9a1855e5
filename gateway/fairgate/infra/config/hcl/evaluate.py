"""Evaluates constant expressions. There is no context: no variables and no functions.

A method returns None after reporting an error. Its caller goes on to the sibling expressions, so
that their errors are found too, and then returns None without a further message.
"""

from collections.abc import Callable

from fairgate.infra.config.diagnostics import Report, quote
from fairgate.infra.config.hcl import arithmetic
from fairgate.infra.config.hcl.nodes import Data, Malformed, Value, describe
from fairgate.infra.config.hcl.outline import number_at
from fairgate.infra.config.hcl.strings import Span, as_text, literal_parts
from fairgate.infra.config.hcl.tree import Node, branches, follows, start_of, word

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
    """Evaluates nodes of the outline's tree, taking literals from the original text."""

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
        """Calls `function` on the operands' data, unless one failed, and reports its ValueError."""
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
    """The `${ }` nodes of a string."""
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
