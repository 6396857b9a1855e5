"""What HCL evaluates to, against Python's own arithmetic and strings."""

import operator
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.infra.config.test_hcl import plain, read

ATOM = 3
OPERATORS = {
    "+": (1, operator.add),
    "-": (1, operator.sub),
    "*": (2, operator.mul),
    "/": (2, operator.truediv),
}


def join(left, symbol, right, space):
    """Terms are (text, value or None for a division by zero, precedence). No spare brackets."""
    rank, apply = OPERATORS[symbol]
    first = left[0] if left[2] >= rank else f"({left[0]})"
    second = right[0] if right[2] > rank else f"({right[0]})"
    undefined = None in (left[1], right[1]) or (symbol == "/" and right[1] == 0)
    value = None if undefined else apply(left[1], right[1])
    return f"{first}{space}{symbol}{space}{second}", value, rank


TERMS = st.recursive(
    st.sampled_from(["0", "1", "7", "-3", "0.1", "12.5", "2e2", "25E-2"]).map(
        lambda text: (text, Fraction(text), ATOM)
    ),
    lambda inner: st.builds(
        join, inner, st.sampled_from(list(OPERATORS)), inner, st.sampled_from(["", " "])
    ),
    max_leaves=8,
)
# Each is how it is written in a string, and what that means.
PIECES = st.sampled_from(
    [
        *[(text, text) for text in ("a", " ", "é", "😀", "#", "//", "/*", "}", "$ ", "% ", "'")],
        *[(r"\n", "\n"), (r"\"", '"'), (r"\\", "\\"), (r"\u00e9", "é"), (r"\u0024{", "${")],
        *[("$${", "${"), ("%%{", "%{"), ("${1 + 1}", "2"), ('${"}"}', "}")],
    ]
)


def evaluate(expression):
    file, errors = read(f"a = {expression}\n")
    return errors[0].partition(" ")[2] if errors else plain(file.body[0].value)


@settings(max_examples=50)
@given(TERMS)
def test_arithmetic_is_exact_and_keeps_precedence(term):
    text, value, _ = term
    assert evaluate(text) == ("division by zero" if value is None else value)


@settings(max_examples=50)
@given(st.lists(PIECES, max_size=8))
def test_a_string_means_what_its_pieces_mean(pieces):
    written, meant = ("".join(piece[side] for piece in pieces) for side in (0, 1))
    assert evaluate(f'"x{written}"') == f"x{meant}"
