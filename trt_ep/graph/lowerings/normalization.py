"""ONNX Runtime's fused normalizations, as sums followed by ONNX's own."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import count_up, rank_of, shape_from, size_of
from trt_ep.graph.nodes import attribute, is_used, operands, required
from trt_ep.graph.rewrite import Results, Rules, Writer

rules = Rules()

_FUSED_EPSILON = 1e-12


@rules.on("SimplifiedLayerNormalization", "com.microsoft.SimplifiedLayerNormalization")
def _simplified(op: Writer, node: ir.Node) -> Results:
    x, scale = required(node, 2)
    axis, epsilon = attribute(node, "axis", -1), attribute(node, "epsilon", 1e-5)
    if x.dtype == scale.dtype:
        result = op.RMSNormalization(x, scale, axis=axis, epsilon=epsilon)
    else:
        wide = (op.cast(each, ir.DataType.FLOAT) for each in (x, scale))
        result = op.cast(op.RMSNormalization(*wide, axis=axis, epsilon=epsilon), scale.dtype)
    if not any(map(is_used, node.outputs[1:])):
        return result
    axes = list(range(axis, 0 if axis < 0 else rank_of(x, "input")))
    return [result, _inverse_root_mean_square(op, op.cast(x, ir.DataType.FLOAT), axes, epsilon)]


@rules.on("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def _skip(op: Writer, node: ir.Node) -> Results:
    x, skip, gamma = required(node, 3)
    is_centered = node.op_type == "SkipLayerNormalization"
    beta, bias = operands(node, 5)[3:] if is_centered else (None, operands(node, 4)[3])
    epsilon = attribute(node, "epsilon", _FUSED_EPSILON)
    # The bias comes first, where TensorRT can fuse it into the matrix product that made x.
    total = op.Add(x if bias is None else op.Add(x, bias), skip)
    if is_centered:
        result = op.LayerNormalization(total, gamma, beta, epsilon=epsilon)
    else:
        result = op.RMSNormalization(total, gamma, epsilon=epsilon)
    if not any(map(is_used, node.outputs[1:3])):
        return [result, None, None, total]
    wide = op.cast(total, ir.DataType.FLOAT)
    mean = op.ReduceMean(wide, [-1])
    if not is_centered:
        mean = op.Expand(0.0, op.Shape(mean))
    return [result, mean, _inverse_root_mean_square(op, op.Sub(wide, mean), [-1], epsilon), total]


@rules.on("com.microsoft.EmbedLayerNormalization")
def _embed(op: Writer, node: ir.Node) -> Results:
    ids, segment_ids, words, places, segments, gamma, beta, mask, positions = operands(node, 9)
    assert ids is not None
    total = op.Add(op.Gather(words, ids), op.Gather(places, positions or count_up(op, size_of(op, ids, 1))))
    if segment_ids is not None:
        total = op.Add(total, op.Gather(segments, segment_ids))
    result = op.LayerNormalization(total, gamma, beta, epsilon=attribute(node, "epsilon", _FUSED_EPSILON))
    if mask is None:
        lengths = op.Expand(op.constant(0, ir.DataType.INT32), shape_from(op, size_of(op, ids, 0)))
    else:
        lengths = op.ReduceSum(op.Cast(op.Equal(mask, 1), to=ir.DataType.INT32), [1], keepdims=0)
    return [result, lengths, total]


def _inverse_root_mean_square(op: Writer, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    return op.Reciprocal(op.Sqrt(op.Add(op.ReduceMean(op.Mul(x, x), axes), epsilon)))
