"""Exact numbers and the operators. Functions raise ValueError with a message for the user.

Numbers are fractions while they are computed, so that 0.1 + 0.2 is 0.3 and 1/3 * 3 is 1.
"""

import operator
import re
from collections.abc import Callable
from decimal import ROUND_DOWN, Context, Decimal, Inexact
from fractions import Fraction

from fairgate.infra.config.hcl.nodes import Data, describe

MAX_DIGITS = 64
_BOUND = 10**MAX_DIGITS
_OUT_OF_RANGE = f"number out of range: it may have at most {MAX_DIGITS} digits when written out"
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?([0-9]+))?")

_NUMERIC: dict[str, Callable[[Fraction, Fraction], Fraction | bool]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    # Unlike Python's, HCL's remainder has the sign of the dividend.
    "%": lambda left, right: left - right * int(left / right),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def as_number(data: Data) -> Fraction:
    """As in HCL, a string that spells a number is one."""
    if isinstance(data, Fraction):
        return data
    match = _NUMBER.fullmatch(data) if isinstance(data, str) else None
    if match is None:
        raise ValueError(f"expected a number, found {describe(data)}")
    # Checked on the text: computing 1e999999999 would take minutes.
    if len(match[0]) > 2 * MAX_DIGITS or int(match[1] or 0) > 2 * MAX_DIGITS:
        raise ValueError(_OUT_OF_RANGE)
    return _bounded(Fraction(match[0]))


def as_bool(data: Data) -> bool:
    if isinstance(data, bool):
        return data
    if data in ("true", "false"):
        return data == "true"
    raise ValueError(f"expected true or false, found {describe(data)}")


def as_decimal(number: Fraction) -> Decimal:
    """Exact if the digits end. Otherwise cut, not rounded, so that 2/3 and 1/3 stay within 1."""
    terms = Decimal(number.numerator), Decimal(number.denominator)
    try:
        return Context(prec=5 * MAX_DIGITS, traps=[Inexact]).divide(*terms)
    except Inexact:
        return Context(prec=28, rounding=ROUND_DOWN).divide(*terms)


def unary(symbol: str, operand: Data) -> Data:
    return -as_number(operand) if symbol == "-" else not as_bool(operand)


def binary(symbol: str, left: Data, right: Data) -> Data:
    if symbol in ("==", "!="):
        return _equal(left, right) == (symbol == "==")
    if symbol in ("&&", "||"):
        return (all if symbol == "&&" else any)([as_bool(left), as_bool(right)])
    try:
        result = _NUMERIC[symbol](as_number(left), as_number(right))
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return result if isinstance(result, bool) else _bounded(result)


def _equal(left: Data, right: Data) -> bool:
    if isinstance(left, list) and isinstance(right, list):
        pairs = zip(left, right, strict=True)
        return len(left) == len(right) and all(_equal(a.data, b.data) for a, b in pairs)
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(
            _equal(left[key].data, right[key].data) for key in left
        )
    # In Python alone, True equals 1.
    return type(left) is type(right) and left == right


def _bounded(number: Fraction) -> Fraction:
    if abs(number.numerator) >= _BOUND or number.denominator > _BOUND:
        raise ValueError(_OUT_OF_RANGE)
    return number
