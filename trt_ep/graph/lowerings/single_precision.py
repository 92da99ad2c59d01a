"""Keeps a lowering's intermediate results in float32, as the kernel that it replaces keeps them."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.rewrite import Writer

_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def widened(op: Writer, value: ir.Value) -> ir.Value:
    """Casts a value of 16-bit floats to float32. Any other value stays as it is."""
    return op.Cast(value, to=ir.DataType.FLOAT) if value.dtype in _NARROW else value


def in_fp32(result: ir.Value) -> ir.Value:
    """Keeps precision="fp16" from the node that makes this, and so from the arithmetic that follows it."""
    node = result.producer()
    if node is not None:
        NodeContext(node).wants_fp16 = False
    return result


def wide_sum(op: Writer, first: ir.Value, *others: ir.Value | None) -> ir.Value:
    """Adds the terms in their order, in at least float32. A term that is None is left out."""
    total = widened(op, first)
    for term in others:
        if term is not None:
            total = op.Add(total, widened(op, term))
    return total


def spare_bfloat16(node: ir.Node) -> None:
    """Keeps precision="fp16" from what replaces a bfloat16 product, whose values may be beyond float16's range."""
    if any(value is not None and value.dtype == ir.DataType.BFLOAT16 for value in node.inputs):
        NodeContext(node).wants_fp16 = False
