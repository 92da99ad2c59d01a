"""ONNX Runtime's Gelus and the other element-wise fusions, as their parts. TensorRT fuses those again."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import rank_of
from trt_ep.graph.nodes import attribute, operands, required
from trt_ep.graph.rewrite import Results, Rules, Writer

rules = Rules()


@rules.on("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(op: Writer, node: ir.Node) -> Results:
    x, bias = operands(node, 2)
    return op.Gelu(op.Add(x, bias) if bias else x, approximate="tanh" if node.op_type == "FastGelu" else None)


@rules.on("com.microsoft.QuickGelu")
def _quick_gelu(op: Writer, node: ir.Node) -> Results:
    (x,), alpha = required(node, 1), attribute(node, "alpha", 1.702)
    return op.Mul(x, op.Sigmoid(x if alpha == 1 else op.Mul(x, alpha)))


@rules.on("com.microsoft.BiasSplitGelu")
def _bias_split_gelu(op: Writer, node: ir.Node) -> Results:
    linear, gate = op.node("Split", [op.Add(*required(node, 2))], {"axis": -1, "num_outputs": 2}, outputs=2).outputs
    return op.Mul(linear, op.Gelu(gate))


@rules.on("com.microsoft.BiasAdd")
def _bias_add(op: Writer, node: ir.Node) -> Results:
    x, bias, skip = required(node, 3)
    return op.Add(op.Add(x, bias), skip)


@rules.on("com.microsoft.BiasSoftmax")
def _bias_softmax(op: Writer, node: ir.Node) -> Results:
    x, bias = required(node, 2)
    total, axis = op.Add(x, bias), attribute(node, "axis", 1)
    if axis in (-1, rank_of(x, "input") - 1):
        return op.Softmax(total, axis=-1)
    return op.Reshape(op.Softmax(op.Flatten(total, axis=axis), axis=-1), op.Shape(total), allowzero=1)
