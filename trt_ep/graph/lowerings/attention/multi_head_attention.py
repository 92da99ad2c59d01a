"""ONNX Runtime's Attention, QAttention and MultiHeadAttention, which differ in how they lay out their operands."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.lowerings.attention import fused
from trt_ep.graph.lowerings.attention.dot_product import Attended, DotProduct
from trt_ep.graph.lowerings.attention.masks import LOWEST, Mask
from trt_ep.graph.lowerings.heads import (
    Size,
    axis_identity,
    cache_identity,
    count_up,
    cut,
    fixed_size,
    head_size_of,
    join_heads,
    rank_of,
    shape_from,
    shared,
    size_of,
    split_heads,
    times,
)
from trt_ep.graph.nodes import attribute, is_used, operands, required
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer

rules = Rules()

_INT32 = ir.DataType.INT32
_SHARED_BUFFER = "its past and present must be one buffer; export it without past_present_share_buffer"


class _Heads(NamedTuple):
    """A node's operands, each as [batch, heads, length, head_size]."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    head_size: Size
    value_size: Size


class _Past(NamedTuple):
    """A node's past, and the axis along which its tokens lie."""

    tensor: ir.Value
    axis: int


@rules.on("com.microsoft.Attention")
def _attention(op: Writer, node: ir.Node) -> Results:
    x, weights = required(node, 2)
    bias, mask, past, attention_bias = operands(node, 6)[2:]
    projected = op.MatMul(x, weights)
    if bias is not None:
        projected = op.Add(projected, bias)
    return _attend_to_self(op, node, projected, mask, past, attention_bias)


@rules.on("com.microsoft.QAttention")
def _quantized_attention(op: Writer, node: ir.Node) -> Results:
    x, weights, bias, x_scale, weight_scale = required(node, 5)
    mask, x_zero, weight_zero, past = operands(node, 9)[5:]
    product = op.Cast(op.MatMulInteger(x, weights, x_zero, weight_zero), to=ir.DataType.FLOAT)
    scale = op.Mul(op.cast(x_scale, ir.DataType.FLOAT), op.cast(weight_scale, ir.DataType.FLOAT))
    projected = op.Add(op.cast(op.Mul(product, scale), bias.dtype), bias)
    return _attend_to_self(op, node, projected, mask, past, None)


@rules.on("com.microsoft.MultiHeadAttention")
def _multi_head_attention(op: Writer, node: ir.Node) -> Results:
    mask, bias, past_key, past_value, past_length, beams = operands(node, 10)[4:]
    if beams is not None or (past_length is not None and past_key is not None):
        raise Unsupported(_SHARED_BUFFER)
    heads = _unpack(op, node)
    past = None
    if past_key is not None:
        past = _Past(past_key, axis=2)
        key = op.Concat(past_key, heads.key, axis=2)
        value = op.Concat(past_value, heads.value, axis=2)
        heads = heads._replace(key=key, value=value)
    result, scores, _ = _attend(op, node, heads, mask, bias, past, _has_key_for_each_query(node))
    return [result, heads.key, heads.value, scores]


def _has_key_for_each_query(node: ir.Node) -> bool:
    """Returns whether a MultiHeadAttention is known to have as many new keys as queries."""
    query, key = operands(node, 2)
    if key is None:
        return True
    return query is not None and rank_of(key, "key") != 4 and axis_identity(key, 1) == axis_identity(query, 1)


def _attend_to_self(
    op: Writer, node: ir.Node, projected: ir.Value, mask: ir.Value | None, past: ir.Value | None, bias: ir.Value | None
) -> Results:
    """Writes the attention for queries, keys and values that lie side by side, and returns the node's outputs."""
    if attribute(node, "past_present_share_buffer"):
        raise Unsupported(_SHARED_BUFFER)
    if attribute(node, "do_rotary"):
        raise Unsupported("only ONNX Runtime's CUDA kernel defines its do_rotary; export it with RotaryEmbedding")
    count = attribute(node, "num_heads")
    widths = _projection_widths(node)
    parts = zip(cut(op, projected, widths), widths, strict=True)
    query, key, value = (split_heads(op, part, count, width // count) for part, width in parts)
    if past is not None:
        key = op.Concat(op.Gather(past, 0), key, axis=2)
        value = op.Concat(op.Gather(past, 1), value, axis=2)
    heads = _Heads(query, key, value, widths[0] // count, widths[2] // count)
    result = _attend(op, node, heads, mask, bias, _Past(past, axis=3) if past else None, is_self=True).result
    if not any(map(is_used, node.outputs[1:])):
        return result
    return [result, op.Concat(op.Unsqueeze(key, [0]), op.Unsqueeze(value, [0]), axis=0)]


def _projection_widths(node: ir.Node) -> list[int]:
    """Returns the widths of the queries, keys and values. Raises Unsupported if they are unknown."""
    stated = attribute(node, "qkv_hidden_sizes")
    if stated:
        return list(stated)
    width = fixed_size(node.inputs[1], 1) or fixed_size(node.inputs[2], 0)
    if not width:
        raise Unsupported("TensorRT must know the shape of its weights; export them as constants")
    return [width // 3] * 3


def _unpack(op: Writer, node: ir.Node) -> _Heads:
    """Returns a MultiHeadAttention's operands, with their bias and split into heads, from any of its layouts."""
    (query,) = required(node, 1)
    key, value, bias = operands(node, 4)[1:]
    count = attribute(node, "num_heads")
    if key is None:
        return _unpack_all_three(op, query, bias, count)
    is_split = value is not None and rank_of(key, "key") == 4
    if bias is not None:
        if value is None:
            raise Unsupported("it has a bias for packed keys and values, which no kernel takes")
        query_bias, key_bias, value_bias = _bias_parts(op, bias, query)
        query = op.Add(query, query_bias)
        if not is_split:  # Keys and values that are already split had their bias when they were cached.
            key = op.Add(key, key_bias)
            value = op.Add(value, value_bias)
    size = head_size_of(op, query, count)
    query = split_heads(op, query, count, size)
    if value is None:  # The keys hold the values too, as [batch, length, heads, 2, head_size].
        return _Heads(query, _packed_part(op, key, 0), _packed_part(op, key, 1), size, size)
    if is_split:
        if not fixed_size(key, 3):
            key = op.Reshape(key, shape_from(op, 0, 0, 0, size))
        return _Heads(query, key, value, size, fixed_size(value, 3) or size_of(op, value, 3))
    value_size = head_size_of(op, value, count)
    return _Heads(query, split_heads(op, key, count, size), split_heads(op, value, count, value_size), size, value_size)


def _unpack_all_three(op: Writer, packed: ir.Value, bias: ir.Value | None, count: int) -> _Heads:
    """Returns the operands from one tensor of [batch, length, heads, 3, head_size]."""
    size: Size = fixed_size(packed, 4) or size_of(op, packed, 4)
    if bias is not None:
        packed = op.Add(packed, op.Transpose(op.Reshape(bias, shape_from(op, 3, count, size)), perm=[1, 0, 2]))
    query, key, value = (_packed_part(op, packed, part) for part in range(3))
    return _Heads(query, key, value, size, size)


def _bias_parts(op: Writer, bias: ir.Value, query: ir.Value) -> list[ir.Value]:
    """Returns the biases of the queries, the keys and the values."""
    width = fixed_size(query, 2) or size_of(op, query, 2)
    bounds: list[Size] = [0, width, times(op, width, 2), 2**31 - 1]
    return [op.Slice(bias, shape_from(op, start), shape_from(op, end)) for start, end in pairwise(bounds)]


def _packed_part(op: Writer, packed: ir.Value, part: int) -> ir.Value:
    return op.Transpose(op.Squeeze(op.Slice(packed, [part], [part + 1], [3]), [3]), perm=[0, 2, 1, 3])


def _attend(
    op: Writer,
    node: ir.Node,
    heads: _Heads,
    mask: ir.Value | None,
    bias: ir.Value | None,
    past: _Past | None,
    is_self: bool,
) -> Attended:
    """Writes the attention, and returns its results with the heads joined.

    `is_self` says that there are as many new keys as queries.
    """
    count = attribute(node, "num_heads")
    is_causal = attribute(node, "unidirectional") == 1
    filter_value = attribute(node, "mask_filter_value", -10000.0)
    gives_scores = any(map(is_used, node.outputs[3:]))
    product = DotProduct(
        op, node, heads.query, count, count, heads.head_size, heads.value_size, gives_scores=gives_scores
    )

    def make_mask() -> Mask:
        batch = size_of(op, heads.query, 0)
        queries = size_of(op, heads.query, 2)
        keys = size_of(op, heads.key, 2)
        past_length = size_of(op, past.tensor, past.axis) if past else op.constant([0])
        padding = None
        if mask is not None:
            is_kept = _unmasked(op, mask, batch, past_length, queries, keys)
            padding = op.Where(is_kept, op.constant(0.0), filter_value)
        visible = _not_later(op, past_length, queries, keys) if is_causal else None
        return product.mask(visible, padding, bias, hidden=LOWEST)

    if product.is_fused and is_causal and is_self and not (mask or bias or past):
        attended = product.attend(heads.key, heads.value, *fused.causal(op, node, heads.query, heads.key))
    else:
        query_length = axis_identity(required(node, 1)[0], 1)
        lengths = (query_length, is_self or node.inputs[1], past and cache_identity(past.tensor, past.axis))
        mask_key = ("mask", mask, bias, is_causal, filter_value, lengths, product.is_fused, heads.query.dtype)
        attended = product.attend(heads.key, heads.value, shared(op, node, mask_key, make_mask))
    return attended._replace(result=join_heads(op, attended.result, times(op, heads.value_size, count)))


def _not_later(op: Writer, past: ir.Value, queries: ir.Value, keys: ir.Value) -> ir.Value:
    """Returns the causal mask, as [queries, keys].

    The last query sees every key, also where there are more new keys than queries.
    """
    seen = op.Unsqueeze(op.Add(count_up(op, queries), 1), [1])
    is_last = op.Equal(seen, op.Cast(queries, to=_INT32))
    return op.Or(op.Less(count_up(op, keys), op.Add(seen, op.Cast(past, to=_INT32))), is_last)


def _unmasked(
    op: Writer, mask: ir.Value, batch: ir.Value, past: ir.Value, queries: ir.Value, keys: ir.Value
) -> ir.Value:
    """Returns which keys are not padding, as [batch, 1, queries or 1, keys]."""
    rank = rank_of(mask, "mask")
    if rank == 4:  # The mask is a square for the longest sequence, of which this step uses a part.
        starts = shape_from(op, past, 0)
        ends = shape_from(op, op.Add(past, queries), keys)
        return op.Greater(op.Slice(mask, starts, ends, [2, 3]), 0)
    if rank > 1:
        return op.Unsqueeze(op.Greater(mask, 0), [1, 2] if rank == 2 else [1])
    # The mask holds each row's end. The starts follow if it is twice as long as the batch, which only a run may tell.
    position = count_up(op, keys)
    row = op.Unsqueeze(count_up(op, batch), [1, 2, 3])
    has_starts = op.Cast(op.Equal(op.Shape(mask), op.Mul(batch, 2)), to=_INT32)
    start_index = op.Add(row, op.Mul(op.Cast(batch, to=_INT32), has_starts))
    start = op.Mul(op.Gather(mask, start_index), has_starts)
    return op.And(op.Less(position, op.Gather(mask, row)), op.Not(op.Less(position, start)))
