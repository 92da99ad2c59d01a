"""Bounds on one side. TensorRT's Clip is an activation, which wants finite bounds, and its Relu takes no int32."""

from __future__ import annotations

import math

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, constant, operands
from trt_ep.graph.rewrite import Results, Rules, Writer

rules = Rules()


@rules.on("Clip")
def _without_infinite_bounds(op: Writer, node: ir.Node) -> Results:
    """Writes a one-sided Clip as a Where. Max or Min could turn a zero that equals the bound into its other sign."""
    x, low, high = operands(node, 3)
    if x is None or x.dtype is None or not x.dtype.is_floating_point():
        return None
    # A bound that is left out is the type's finite limit, so it still clips an infinity.
    lower = low or attribute(node, "min", float(x.dtype.min))
    upper = high or attribute(node, "max", float(x.dtype.max))
    has_lower = not _is_constantly(lower, -math.inf)
    has_upper = not _is_constantly(upper, math.inf)
    if has_lower and has_upper:
        return None
    if has_lower:
        return op.Where(op.Less(x, lower), lower, x)
    if has_upper:
        return op.Where(op.Greater(x, upper), upper, x)
    return x


@rules.on("Relu")
def _relu_on_integers(op: Writer, node: ir.Node) -> Results:
    return op.Max(*node.inputs, 0) if node.outputs[0].dtype == ir.DataType.INT32 else None


def _is_constantly(bound: ir.Value | float, number: float) -> bool:
    return bool((constant(bound) if isinstance(bound, ir.Value) else bound) == number)
