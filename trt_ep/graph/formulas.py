"""Evaluates the formulas that shape inference leaves in a tensor's dimensions."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir


def evaluate(formula: str, sizes: Mapping[str, int]) -> int | None:
    try:
        result = ir.SymbolicDim(formula).evaluate(sizes)
    except (ValueError, TypeError, ArithmeticError):
        return None
    return result if isinstance(result, int) else None
