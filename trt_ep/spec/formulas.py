"""Computes by interval arithmetic the range of a dimension that is a formula, such as `floor(height/2) + 1`.

`UpTo(n)` stands for a size that the data decides, from 0 to n.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from trt_ep.spec.profiles import LARGEST_SIZE, Span

_MAX_LENGTH = 4000
_MAX_OPERANDS = 8  # Each operand doubles the corners to try.
# Each of these rises or falls steadily with each operand, so its extremes lie at the operands' extremes.
_MONOTONIC: dict[object, Callable[..., Fraction | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda *factors: math.prod(factors),
    "floor": math.floor,
    "ceiling": math.ceil,
    "ceil": math.ceil,
    "Max": max,
    "Min": min,
    "max": max,
    "min": min,
}


class _Interval(NamedTuple):
    least: Fraction
    usual: Fraction
    greatest: Fraction


def variables(formula: str) -> list[str]:
    """Returns the names in a formula, other than those of functions."""
    return list(dict.fromkeys(re.findall(r"[A-Za-z_]\w*\b(?!\()", formula)))


def span_of(formula: str, spans: Mapping[str, Span]) -> Span | None:
    """Returns a range that holds every value that the formula can take, or None if none can be found."""
    if len(formula) > _MAX_LENGTH:
        return None
    try:
        least, usual, greatest = _evaluate(ast.parse(formula.strip(), mode="eval").body, spans)
    except (SyntaxError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None
    if abs(usual) > LARGEST_SIZE:
        return None
    return Span(max(math.floor(least), -LARGEST_SIZE), math.floor(usual), min(math.ceil(greatest), LARGEST_SIZE))


def _evaluate(node: ast.expr, spans: Mapping[str, Span]) -> _Interval:
    match node:
        case ast.Constant(value=int() | float() as number):
            return _Interval(Fraction(number), Fraction(number), Fraction(number))
        case ast.Name(id=name):
            return _Interval(Fraction(spans[name].min), Fraction(spans[name].opt), Fraction(spans[name].max))
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int() as n)) if 1 <= n <= _MAX_OPERANDS:
            return _apply(ast.Pow, [_evaluate(left, spans)] * n)
        case ast.BinOp(left=left, op=op, right=right) if not isinstance(op, ast.Pow):
            return _apply(type(op), [_evaluate(left, spans), _evaluate(right, spans)])
        case ast.UnaryOp(op=sign, operand=operand):
            return _apply(type(sign), [_evaluate(operand, spans)])
        case ast.Call(func=ast.Name(id=name), args=arguments) if len(arguments) <= _MAX_OPERANDS:
            return _apply(name, [_evaluate(argument, spans) for argument in arguments])
    raise ValueError("not a formula")


def _apply(operation: type[ast.AST] | str, operands: list[_Interval]) -> _Interval:
    """Returns the interval of an operator's or a named function's result."""
    if operation in (ast.Div, ast.FloorDiv, ast.Mod, "Mod") and operands[1].least <= 0:
        raise ZeroDivisionError
    if operation == "UpTo":
        return _Interval(Fraction(0), Fraction(math.ceil(operands[0].usual / 2)), operands[0].greatest)
    if operation in (ast.Mod, "Mod"):
        usual = operands[0].usual % operands[1].usual
        if all(each.least == each.greatest for each in operands):
            return _Interval(usual, usual, usual)
        return _Interval(Fraction(0), usual, operands[1].greatest - 1)
    function = _MONOTONIC[operation]
    corners = product(*((each.least, each.greatest) for each in operands))
    extremes = [Fraction(function(*corner)) for corner in corners]
    usual = Fraction(function(*(each.usual for each in operands)))
    return _Interval(min(extremes), usual, max(extremes))
