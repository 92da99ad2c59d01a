"""ONNX Runtime's Gelus and the other element-wise fusions, as their parts. TensorRT fuses those again."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import rank_of
from trt_ep.graph.lowerings.single_precision import wide_sum
from trt_ep.graph.nodes import attribute, operands, required
from trt_ep.graph.rewrite import Results, Rules, Writer

rules = Rules()


@rules.on("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(op: Writer, node: ir.Node) -> Results:
    (x,) = required(node, 1)
    return biased_gelu(op, x, operands(node, 2)[1], "tanh" if node.op_type == "FastGelu" else None)


def biased_gelu(op: Writer, x: ir.Value, bias: ir.Value | None, approximate: str | None) -> ir.Value:
    """Adds the bias in float32. In 16 bits the sum could overflow to -inf, whose Gelu is NaN."""
    if bias is None:
        return op.Gelu(x, approximate=approximate)
    return op.cast(op.Gelu(wide_sum(op, x, bias), approximate=approximate), x.dtype)


@rules.on("com.microsoft.QuickGelu")
def _quick_gelu(op: Writer, node: ir.Node) -> Results:
    (x,) = required(node, 1)
    alpha = attribute(node, "alpha", 1.702)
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
    total = wide_sum(op, x, bias)
    axis = attribute(node, "axis", 1)
    if axis in (-1, rank_of(x, "input") - 1):
        shares = op.Softmax(total, axis=-1)
    else:
        shares = op.Reshape(op.Softmax(op.Flatten(total, axis=axis), axis=-1), op.Shape(total), allowzero=1)
    return op.cast(shares, x.dtype)
