"""Bounds on one side. TensorRT's Clip is an activation, which wants finite bounds, and its Relu takes no int32."""

from __future__ import annotations

import math

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, constant, operands
from trt_ep.graph.rewrite import OPSET, Results, Rules, Writer

_FIRST_WITH_BROADCAST = 8

rules = Rules()


@rules.on("Clip")
def _without_infinite_bounds(op: Writer, node: ir.Node) -> Results:
    x, low, high = operands(node, 3)
    sides = {"Max": (low or attribute(node, "min"), -math.inf), "Min": (high or attribute(node, "max"), math.inf)}
    idle = [
        kind
        for kind, (bound, end) in sides.items()
        if (constant(bound) if isinstance(bound, ir.Value) else bound) == end
    ]
    if not idle:
        return None
    for kind, (bound, _) in sides.items():
        if kind not in idle and bound is not None:
            x = op.node(kind, [x, bound], {}, version=max(node.version or OPSET, _FIRST_WITH_BROADCAST)).outputs[0]
    return x


@rules.on("Relu")
def _relu_on_integers(op: Writer, node: ir.Node) -> Results:
    return op.Max(*node.inputs, 0) if node.outputs[0].dtype == ir.DataType.INT32 else None
