"""ONNX Runtime's fused normalizations, as sums followed by ONNX's own."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import count_up, rank_of, size_of
from trt_ep.graph.lowerings.single_precision import in_fp32, wide_sum, widened
from trt_ep.graph.nodes import attribute, is_used, operands, required
from trt_ep.graph.rewrite import Results, Rules, Writer

rules = Rules()

_FUSED_EPSILON = 1e-12


@rules.on("SimplifiedLayerNormalization", "com.microsoft.SimplifiedLayerNormalization")
def _simplified(op: Writer, node: ir.Node) -> Results:
    x, scale = required(node, 2)
    axis = attribute(node, "axis", -1)
    epsilon = attribute(node, "epsilon", 1e-5)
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
    wide = in_fp32(wide_sum(op, x, bias, skip))
    if is_centered:
        normalized = _layer_normalization(op, wide, gamma, beta, epsilon)
    else:
        normalized = op.RMSNormalization(wide, widened(op, gamma), epsilon=epsilon)
    result = op.cast(normalized, x.dtype)
    total = op.cast(wide, x.dtype)
    if not any(map(is_used, node.outputs[1:3])):
        return [result, None, None, total]
    mean = op.ReduceMean(wide, [-1])
    if not is_centered:
        mean = op.Expand(0.0, op.Shape(mean))
    return [result, mean, _inverse_root_mean_square(op, op.Sub(wide, mean), [-1], epsilon), total]


@rules.on("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def _group(op: Writer, node: ir.Node) -> Results:
    total, gamma, beta = required(node, 3)
    skip, bias = operands(node, 5)[3:]
    is_channels_last = attribute(node, "channels_last", 1)
    for addend in filter(None, (skip, bias)):
        if (rank := rank_of(addend, "skip and bias")) == 2 or (rank == 1 and not is_channels_last):
            addend = op.Unsqueeze(addend, [1, 2] if is_channels_last else [-2, -1])
        total = op.Add(total, addend)
    x = op.Transpose(total, perm=[0, 3, 1, 2]) if is_channels_last else total
    settings = {"num_groups": attribute(node, "groups"), "epsilon": attribute(node, "epsilon", 1e-5)}
    result = op.GroupNormalization(x, op.cast(gamma, x.dtype), op.cast(beta, x.dtype), **settings)
    # ONNX 1.19 infers neither the type nor the shape.
    result.type = x.type
    result.shape = x.shape
    if attribute(node, "activation"):
        result = op.Mul(result, op.Sigmoid(result))
    return [op.Transpose(result, perm=[0, 2, 3, 1]) if is_channels_last else result, total]


@rules.on("com.microsoft.EmbedLayerNormalization")
def _embed(op: Writer, node: ir.Node) -> Results:
    *tables, gamma, beta, _, positions = operands(node, 9)[2:]
    rows = [table and op.Gather(table, ids) for table, ids in zip(tables, _ids(op, node, positions), strict=True)]
    return _sum_embeddings(op, node, rows, gamma, beta)


@rules.on("com.microsoft.QEmbedLayerNormalization")
def _quantized_embed(op: Writer, node: ir.Node) -> Results:
    inputs = operands(node, 18)
    parts = zip(inputs[2:7], [*_ids(op, node, None), None, None], inputs[8:13], inputs[13:18], strict=True)
    *rows, gamma, beta = (
        table and op.DequantizeLinear(op.Gather(table, ids) if ids else table, scale, zero)
        for table, ids, scale, zero in parts
    )
    return _sum_embeddings(op, node, rows, gamma, beta)


def _ids(op: Writer, node: ir.Node, positions: ir.Value | None) -> list[ir.Value | None]:
    """Returns the ids of the words, the positions and the segments."""
    (words,) = required(node, 1)
    return [words, positions or count_up(op, size_of(op, words, 1)), node.inputs[1]]


def _sum_embeddings(
    op: Writer, node: ir.Node, rows: list[ir.Value | None], gamma: ir.Value | None, beta: ir.Value | None
) -> Results:
    words, *others = rows
    assert words is not None
    assert gamma is not None
    total = in_fp32(wide_sum(op, words, *others))
    result = _layer_normalization(op, total, gamma, beta, attribute(node, "epsilon", _FUSED_EPSILON))
    mask = operands(node, 8)[7]
    if mask is None:
        lengths = op.Expand(op.constant(0, ir.DataType.INT32), size_of(op, total, 0))
    else:
        lengths = op.ReduceSum(op.Cast(op.Equal(mask, 1), to=ir.DataType.INT32), [1], keepdims=0)
    return [op.cast(result, words.dtype), lengths, op.cast(total, words.dtype)]


def _layer_normalization(
    op: Writer, wide: ir.Value, gamma: ir.Value, beta: ir.Value | None, epsilon: float
) -> ir.Value:
    """Normalizes a sum that is still in float32."""
    return op.LayerNormalization(wide, widened(op, gamma), beta and widened(op, beta), epsilon=epsilon)


def _inverse_root_mean_square(op: Writer, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    return op.Reciprocal(op.Sqrt(op.Add(op.ReduceMean(op.Mul(x, x), axes), epsilon)))
