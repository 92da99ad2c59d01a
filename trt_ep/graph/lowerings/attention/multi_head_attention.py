"""ONNX Runtime's Attention, QAttention and MultiHeadAttention, which differ in how they come by their heads."""

from __future__ import annotations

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
    """The tensors are [batch, heads, length, head_size], and have no past yet."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    head_size: Size
    value_size: Size


@rules.on("com.microsoft.Attention")
def _attention(op: Writer, node: ir.Node) -> Results:
    x, weights = required(node, 2)
    bias, mask, past, attention_bias = operands(node, 6)[2:]
    projected = op.MatMul(x, weights)
    return _attend_to_self(op, node, projected if bias is None else op.Add(projected, bias), mask, past, attention_bias)


@rules.on("com.microsoft.QAttention")
def _quantized_attention(op: Writer, node: ir.Node) -> Results:
    x, weights, bias, x_scale, weight_scale = required(node, 5)
    mask, x_zero, weight_zero, past = operands(node, 9)[5:]
    product = op.Cast(op.MatMulInteger(x, weights, x_zero, weight_zero), to=ir.DataType.FLOAT)
    scale = op.Mul(op.cast(x_scale, ir.DataType.FLOAT), op.cast(weight_scale, ir.DataType.FLOAT))
    return _attend_to_self(op, node, op.Add(op.cast(op.Mul(product, scale), bias.dtype), bias), mask, past, None)


@rules.on("com.microsoft.MultiHeadAttention")
def _multi_head_attention(op: Writer, node: ir.Node) -> Results:
    mask, bias, past_key, past_value, past_length, beams = operands(node, 10)[4:]
    if beams is not None or (past_length is not None and past_key is not None):
        raise Unsupported(_SHARED_BUFFER)
    heads = _unpack(op, node)
    if past_key is not None:
        key, value = op.Concat(past_key, heads.key, axis=2), op.Concat(past_value, heads.value, axis=2)
        heads = heads._replace(key=key, value=value)
    query, key_input = operands(node, 2)
    is_self = key_input is None or (
        query is not None and rank_of(key_input, "key") != 4 and axis_identity(key_input, 1) == axis_identity(query, 1)
    )
    result, scores, _ = _attend(op, node, heads, mask, bias, (past_key, 2) if past_key else None, is_self)
    return [result, heads.key, heads.value, scores]


def _attend_to_self(
    op: Writer, node: ir.Node, projected: ir.Value, mask: ir.Value | None, past: ir.Value | None, bias: ir.Value | None
) -> Results:
    if attribute(node, "past_present_share_buffer"):
        raise Unsupported(_SHARED_BUFFER)
    if attribute(node, "do_rotary"):
        raise Unsupported("only ONNX Runtime's CUDA kernel defines its do_rotary; export it with RotaryEmbedding")
    count, width = attribute(node, "num_heads"), fixed_size(node.inputs[1], 1) or fixed_size(node.inputs[2], 0)
    widths = attribute(node, "qkv_hidden_sizes") or (width and [width // 3] * 3)
    if not widths:
        raise Unsupported("TensorRT must know the shape of its weights; declare it in the model")
    parts = zip(cut(op, projected, widths), widths, strict=True)
    query, key, value = (split_heads(op, part, count, size // count) for part, size in parts)
    if past is not None:
        key, value = (op.Concat(op.Gather(past, side), new, axis=2) for side, new in enumerate((key, value)))
    heads = _Heads(query, key, value, widths[0] // count, widths[2] // count)
    result = _attend(op, node, heads, mask, bias, (past, 3) if past else None, is_self=True).result
    if not any(map(is_used, node.outputs[1:])):
        return result
    return [result, op.Concat(op.Unsqueeze(key, [0]), op.Unsqueeze(value, [0]), axis=0)]


def _unpack(op: Writer, node: ir.Node) -> _Heads:
    (query,), (key, value, bias), count = required(node, 1), operands(node, 4)[1:], attribute(node, "num_heads")
    if key is None:  # [batch, length, heads, 3, head_size]
        size: Size = fixed_size(query, 4) or size_of(op, query, 4)
        if bias is not None:
            query = op.Add(query, op.Transpose(op.Reshape(bias, shape_from(op, 3, count, size)), perm=[1, 0, 2]))
        query, key, value = (_packed_part(op, query, part) for part in range(3))
        return _Heads(query, key, value, size, size)
    is_split = value is not None and rank_of(key, "key") == 4
    if bias is not None:
        if value is None:
            raise Unsupported("it has a bias for packed keys and values, which no kernel takes")
        width = fixed_size(query, 2) or size_of(op, query, 2)
        ends = [0, width, times(op, width, 2), 2**31 - 1]
        parts = [op.Slice(bias, shape_from(op, ends[at]), shape_from(op, ends[at + 1])) for at in range(3)]
        query = op.Add(query, parts[0])
        if not is_split:  # Keys and values that are already split had their bias when they were cached.
            key, value = op.Add(key, parts[1]), op.Add(value, parts[2])
    size = head_size_of(op, query, count)
    query = split_heads(op, query, count, size)
    if value is None:  # [batch, length, heads, 2, head_size]
        return _Heads(query, _packed_part(op, key, 0), _packed_part(op, key, 1), size, size)
    if is_split:
        key = key if fixed_size(key, 3) else op.Reshape(key, shape_from(op, 0, 0, 0, size))
        return _Heads(query, key, value, size, fixed_size(value, 3) or size_of(op, value, 3))
    value_size = head_size_of(op, value, count)
    return _Heads(query, split_heads(op, key, count, size), split_heads(op, value, count, value_size), size, value_size)


def _packed_part(op: Writer, packed: ir.Value, part: int) -> ir.Value:
    return op.Transpose(op.Squeeze(op.Slice(packed, [part], [part + 1], [3]), [3]), perm=[0, 2, 1, 3])


def _attend(
    op: Writer,
    node: ir.Node,
    heads: _Heads,
    mask: ir.Value | None,
    bias: ir.Value | None,
    past_axis: tuple[ir.Value, int] | None,
    is_self: bool,
) -> Attended:
    """`is_self` says that there are as many new keys as queries. The result has its heads joined."""
    count, is_causal = attribute(node, "num_heads"), attribute(node, "unidirectional") == 1
    gives_scores = any(map(is_used, node.outputs[3:]))
    product = DotProduct(
        op, node, heads.query, count, count, heads.head_size, heads.value_size, gives_scores=gives_scores
    )
    filter_value = attribute(node, "mask_filter_value", -10000.0)
    is_only_causal = product.is_fused and is_causal and is_self and not (mask or bias or past_axis)

    def make_mask() -> Mask:
        batch, queries, keys = size_of(op, heads.query, 0), size_of(op, heads.query, 2), size_of(op, heads.key, 2)
        past = size_of(op, *past_axis) if past_axis else op.constant([0])
        kept = mask and _unmasked(op, mask, batch, past, queries, keys)
        padding = kept and op.Where(kept, op.constant(0.0), filter_value)
        visible = _not_later(op, past, queries, keys) if is_causal else None
        return product.mask(visible, padding, bias, hidden=LOWEST)

    source, key_source = node.inputs[0], node.inputs[1]
    assert source is not None
    lengths = (axis_identity(source, 1), is_self or key_source, past_axis and cache_identity(*past_axis))
    key = ("mask", mask, bias, is_causal, filter_value, lengths, product.is_fused, heads.query.dtype)
    if is_only_causal:
        attended = product.attend(heads.key, heads.value, *fused.causal(op, node, heads.query, heads.key))
    else:
        attended = product.attend(heads.key, heads.value, shared(op, node, key, make_mask))
    return attended._replace(result=join_heads(op, attended.result, times(op, heads.value_size, count)))


def _not_later(op: Writer, past: ir.Value, queries: ir.Value, keys: ir.Value) -> ir.Value:
    """As [queries, keys]. The last query sees every key, also where there are more new keys than queries."""
    seen = op.Unsqueeze(op.Add(count_up(op, queries), 1), [1])
    is_last = op.Equal(seen, op.Cast(queries, to=_INT32))
    return op.Or(op.Less(count_up(op, keys), op.Add(seen, op.Cast(past, to=_INT32))), is_last)


def _unmasked(
    op: Writer, mask: ir.Value, batch: ir.Value, past: ir.Value, queries: ir.Value, keys: ir.Value
) -> ir.Value:
    """The keys that are not padding, as [batch, 1, queries or 1, keys]."""
    rank = rank_of(mask, "mask")
    if rank == 4:  # A square for the longest sequence.
        return op.Greater(
            op.Slice(mask, shape_from(op, past, 0), shape_from(op, op.Add(past, queries), keys), [2, 3]), 0
        )
    if rank > 1:
        return op.Unsqueeze(op.Greater(mask, 0), [1, 2] if rank == 2 else [1])
    # Each row's end. Starts follow only if the length is twice the batch, which may not be known before a run.
    position, row = count_up(op, keys), op.Unsqueeze(count_up(op, batch), [1, 2, 3])
    has_starts = op.Cast(op.Equal(op.Shape(mask), op.Mul(batch, 2)), to=_INT32)
    start = op.Mul(op.Gather(mask, op.Add(row, op.Mul(op.Cast(batch, to=_INT32), has_starts))), has_starts)
    return op.And(op.Less(position, op.Gather(mask, row)), op.Not(op.Less(position, start)))
