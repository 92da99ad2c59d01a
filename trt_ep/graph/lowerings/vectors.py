"""Operators that TensorRT refuses, or gets wrong, on a tensor of rank 1. It gets a row instead."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import attribute
from trt_ep.graph.rewrite import Results, Rules, Writer

rules = Rules()


@rules.on("ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax")
def _along_a_row(op: Writer, node: ir.Node) -> Results:
    if _rank(x := node.inputs[0]) != 1 or attribute(node, "axis", 0) not in (0, -1):
        return None
    if "max" in node.op_type and (node.version or 0) < 13 and "axis" not in node.attributes:
        return None  # The default axis was 1 then.
    row = op.node(node.op_type, [op.Unsqueeze(x, [0])], {**node.attributes, "axis": 1})
    return op.Squeeze(row.outputs[0], [0])


@rules.on("MatMul")
def _vector_times_matrices(op: Writer, node: ir.Node) -> Results:
    """Makes the vector a row, since TensorRT would drop the product's batch axis and not the one that it added."""
    vector, matrices = node.inputs
    if _rank(vector) != 1 or _rank(matrices) < 3:
        return None
    return op.Squeeze(op.MatMul(op.Unsqueeze(vector, [0]), matrices), [-2])


def _rank(value: ir.Value | None) -> int:
    return -1 if value is None or value.shape is None else len(value.shape)
