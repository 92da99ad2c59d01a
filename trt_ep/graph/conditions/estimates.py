"""Cheap bounds on the elements of integer tensors, in terms of numbers that are read directly from the inputs.

The bounds may be wider than the true range. They only let a run pass early, and never refuse one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.conditions.sizes import InputSizes
from trt_ep.graph.conditions.steps import INDEX_TYPES, MAX_DEPTH
from trt_ep.graph.nodes import attribute, made_by, op_of, operands, scalar
from trt_ep.spec.conditions import Reading, Sum

REARRANGING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
"""The operators whose result has the same elements as their first input."""
_SELECTING = (*REARRANGING, "Cast", "Expand", "Tile", "Slice", "Split", "Gather", "GatherElements")
_MAX_SUMS = 8


class Estimate(NamedTuple):
    """Every element lies between the least of `lower` and the greatest of `upper`."""

    lower: tuple[Sum, ...]
    upper: tuple[Sum, ...]

    @property
    def is_constant(self) -> bool:
        """Whether it depends on no input."""
        return not any(bound.terms for bound in (*self.lower, *self.upper))


class Estimator:
    """Estimates the values of one model."""

    def __init__(self, sizes: InputSizes) -> None:
        self._sizes = sizes
        self._known: dict[ir.Value, Estimate | None] = {}

    def estimate(self, value: ir.Value | None, depth: int = 0) -> Estimate | None:
        """Returns bounds on the value's elements, or None if there are no cheap ones."""
        if value is None or depth > MAX_DEPTH:
            return None
        if value not in self._known:
            self._known[value] = self._estimate_anew(value, depth)
        return self._known[value]

    def _estimate_anew(self, value: ir.Value, depth: int) -> Estimate | None:
        if value.dtype == ir.DataType.BOOL:
            return _between(0, 1)
        if value.dtype in (ir.DataType.INT8, ir.DataType.UINT8):
            return _between(int(value.dtype.min), int(value.dtype.max))
        if value.dtype not in INDEX_TYPES:
            return None
        if value.const_value is not None:
            return _of_constant(value.const_value)
        if value in self._sizes.input_positions:
            position = self._sizes.input_positions[value]
            return Estimate((Sum.of(Reading("least", position)),), (Sum.of(Reading("greatest", position)),))
        sizes = self._sizes.held_by(value)
        if sizes is not None:
            return _merged(sizes, sizes)
        node = value.producer()
        if node is None or not node.inputs:
            return None
        return self._of_node(node, lambda operand: self.estimate(operand, depth + 1))

    def _of_node(self, node: ir.Node, estimate: Callable[[ir.Value | None], Estimate | None]) -> Estimate | None:
        op = op_of(node)
        first, second, third = operands(node, 3)
        if op in _SELECTING:
            return estimate(first)
        if op == "Where" or (op == "Clip" and second is not None and third is not None):
            return _union([estimate(second), estimate(third)])
        if op in ("Concat", "Min", "Max", "Clip"):
            return _union([estimate(value) for value in node.inputs if value is not None])
        if op == "ReduceSum":
            return self._of_row_sums(node)
        if op == "Mod" and not attribute(node, "fmod") and (divisor := scalar(second) or 0) > 0:
            return _between(0, int(divisor) - 1)
        if op not in ("Add", "Sub", "Mul", "Range"):
            return None

        left = estimate(first)
        right = estimate(second)
        if left is None or right is None:
            return None
        if op == "Add":
            return _added(left, right)
        if op == "Sub":
            return _added(left, _scaled(right, -1))
        if op == "Mul":
            return _multiplied(left, right)
        counts_up = (scalar(third) or 0) > 0
        return _merged(left.lower, [limit - 1 for limit in right.upper]) if counts_up else None

    def _of_row_sums(self, node: ir.Node) -> Estimate | None:
        """Estimates the sums of an input's rows, which is how a decoder counts the tokens in its mask."""
        source, axes = operands(node, 2)
        while source is not None and source.dtype in INDEX_TYPES and (cast := made_by(source, "Cast")):
            source = cast.inputs[0]
        if source is None or source not in self._sizes.input_positions or source.dtype not in INDEX_TYPES:
            return None
        if not source.shape or scalar(axes) not in (-1, len(source.shape) - 1):
            return None
        position = self._sizes.input_positions[source]
        least = Sum.of(Reading("least_row_sum", position))
        greatest = Sum.of(Reading("greatest_row_sum", position))
        return Estimate((least,), (greatest,))


def _between(least: int, greatest: int) -> Estimate:
    return Estimate((Sum(least),), (Sum(greatest),))


def _of_constant(tensor: ir.TensorProtocol) -> Estimate | None:
    if not tensor.size:
        return None
    return _between(int(np.min(tensor.numpy())), int(np.max(tensor.numpy())))


def _union(estimates: Sequence[Estimate | None]) -> Estimate | None:
    lower: list[Sum] = []
    upper: list[Sum] = []
    for estimate in estimates:
        if estimate is None:
            return None
        lower += estimate.lower
        upper += estimate.upper
    return _merged(lower, upper)


def _added(left: Estimate, right: Estimate) -> Estimate | None:
    lower = [first + second for first in left.lower for second in right.lower]
    upper = [first + second for first in left.upper for second in right.upper]
    return _merged(lower, upper)


def _multiplied(left: Estimate, right: Estimate) -> Estimate | None:
    """Returns None unless one side has constant bounds, since a sum cannot hold a product of two readings."""
    if not right.is_constant:
        return _multiplied(right, left) if left.is_constant else None
    return _union([_scaled(left, factor.constant) for factor in (*right.lower, *right.upper)])


def _scaled(estimate: Estimate, factor: int) -> Estimate:
    lower = tuple(bound * factor for bound in estimate.lower)
    upper = tuple(bound * factor for bound in estimate.upper)
    return Estimate(lower, upper) if factor >= 0 else Estimate(upper, lower)


def _merged(lower: Iterable[Sum], upper: Iterable[Sum]) -> Estimate | None:
    """Keeps the widest of those bounds that differ only in their constant. Returns None if too many are left."""
    lowest = {bound.terms: bound for bound in sorted(lower, key=lambda bound: -bound.constant)}
    highest = {bound.terms: bound for bound in sorted(upper, key=lambda bound: bound.constant)}
    if not lowest or max(len(lowest), len(highest)) > _MAX_SUMS:
        return None
    return Estimate(tuple(lowest.values()), tuple(highest.values()))
