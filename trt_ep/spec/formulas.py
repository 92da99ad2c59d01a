"""The ranges of dimensions that are formulas of others, such as `floor(height/2) + 1`, by interval arithmetic.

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
from typing import Any

from trt_ep.spec.profiles import LARGEST_SIZE, Span

_Interval = tuple[Fraction, Fraction, Fraction]  # Least, usual and greatest.
_LONGEST = 4000
# Each of these rises or falls steadily with each operand, so its extremes lie at the operands' extremes.
_MONOTONIC: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    "floor": math.floor,
    "ceiling": math.ceil,
    "ceil": math.ceil,
    "Max": max,
    "Min": min,
    "max": max,
    "min": min,
}


def variables(formula: str) -> list[str]:
    """The names in a formula, functions aside."""
    return list(dict.fromkeys(re.findall(r"[A-Za-z_]\w*\b(?!\()", formula)))


def span_of(formula: str, spans: Mapping[str, Span]) -> Span | None:
    """A range that holds every value that the formula can take, or None if that cannot be said."""
    try:
        least, usual, most = _evaluate(ast.parse(formula[:_LONGEST].strip(), mode="eval").body, spans)
    except (SyntaxError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None
    if len(formula) > _LONGEST or abs(usual) > LARGEST_SIZE:
        return None
    return Span(max(math.floor(least), -LARGEST_SIZE), math.floor(usual), min(math.ceil(most), LARGEST_SIZE))


def _evaluate(node: ast.expr, spans: Mapping[str, Span]) -> _Interval:
    kind: object
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(number), Fraction(number), Fraction(number)
        case ast.Name(id=name):
            return Fraction(spans[name].min), Fraction(spans[name].opt), Fraction(spans[name].max)
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int() as power)) if 1 <= power <= 8:
            kind, parts = lambda *factors: math.prod(factors), [left] * power
        case ast.BinOp(left=left, op=op, right=right):
            kind, parts = type(op), [left, right]
        case ast.UnaryOp(op=sign, operand=operand):
            kind, parts = type(sign), [operand]
        case ast.Call(func=ast.Name(id=name), args=arguments) if len(arguments) <= 8:
            kind, parts = name, arguments
        case _:
            raise ValueError("not a formula")
    operands = [_evaluate(part, spans) for part in parts]
    if kind in (ast.Div, ast.FloorDiv, ast.Mod, "Mod") and operands[1][0] <= 0:
        raise ZeroDivisionError
    if kind == "UpTo":
        return Fraction(0), Fraction(math.ceil(operands[0][1] / 2)), operands[0][2]
    if kind in (ast.Mod, "Mod"):
        usual, are_fixed = operands[0][1] % operands[1][1], all(each[0] == each[2] for each in operands)
        return (usual, usual, usual) if are_fixed else (Fraction(0), usual, operands[1][2] - 1)
    function = kind if callable(kind) and not isinstance(kind, type) else _MONOTONIC[kind]
    corners = [Fraction(function(*corner)) for corner in product(*((each[0], each[2]) for each in operands))]
    return min(corners), Fraction(function(*(each[1] for each in operands))), max(corners)
