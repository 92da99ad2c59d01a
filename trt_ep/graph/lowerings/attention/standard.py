"""ONNX's own Attention in 16 bits, with its mask, its past and its causal flag in the form that TensorRT fuses."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.attention import fused, kv_cache, masks
from trt_ep.graph.lowerings.attention.masks import Mask
from trt_ep.graph.lowerings.heads import axis_identity, count_up, fixed_size, join_heads, shared, size_of, split_heads
from trt_ep.graph.nodes import attribute, is_used, operands, required
from trt_ep.graph.rewrite import Results, Rules, Writer
from trt_ep.spec.wording import NOT_FUSED

rules = Rules()


@rules.on("Attention")
def _attention(op: Writer, node: ir.Node) -> Results:
    query, key, value = required(node, 3)
    past_key, past_value, lengths = operands(node, 7)[4:]
    is_joined = len(query.shape or ()) == 3
    heads = attribute(node, "q_num_heads") if is_joined else 1
    kv_heads = attribute(node, "kv_num_heads") if is_joined else 1
    head_size = _per_head(query, heads)
    value_size = _per_head(value, kv_heads)
    if obstacle := _obstacle(node) or fused.size_obstacle(head_size, value_size):
        op.note_unchanged(f"{NOT_FUSED}: {obstacle}")
        return None
    assert head_size
    assert value_size

    if is_joined:
        query = split_heads(op, query, heads, head_size)
        key = split_heads(op, key, kv_heads, head_size)
        value = split_heads(op, value, kv_heads, value_size)
    if past_key is not None:
        key = op.Concat(past_key, key, axis=2)
        value = op.Concat(past_value, value, axis=2)
    presents = [key, value]

    mask, is_causal = _mask(op, node, query, key)
    if lengths is not None:
        lengths = op.cast(lengths, ir.DataType.INT32)
        if not op.target.has_key_value_lengths:
            key, value = (kv_cache.cleared_from(op, each, lengths) for each in presents)
            lengths = None
    scale = attribute(node, "scale", 1 / math.sqrt(head_size))
    result = fused.attend(op, fused.Heads(query, key, value, head_size, value_size), scale, mask, 0, is_causal, lengths)
    return [join_heads(op, result, heads * value_size) if is_joined else result, *presents]


def _per_head(operand: ir.Value, heads: int) -> int | None:
    width = fixed_size(operand, -1)
    return width // heads if width else None


def _obstacle(node: ir.Node) -> str | None:
    query, _, value = required(node, 3)
    has_window = any(name.endswith("window_size") and each.value >= 0 for name, each in node.attributes.items())
    if attribute(node, "softcap") or has_window or any(map(is_used, node.outputs[3:])):
        return "it has a softcap, a window or an output of scores"
    if query.dtype != value.dtype:
        return "its queries and values differ in type"
    return fused.type_obstacle(node, query.dtype)


def _mask(op: Writer, node: ir.Node, query: ir.Value, key: ir.Value) -> tuple[Mask, bool]:
    """Returns the mask, and whether to set TensorRT's causal flag."""
    given, past, _, lengths = operands(node, 7)[3:]
    is_causal = bool(attribute(node, "is_causal"))
    if given is None and lengths is None and not is_causal:
        return Mask(), False
    if given is None and lengths is None and past is None:
        return fused.causal(op, node, query, key)
    dtype = query.dtype
    assert dtype is not None

    def make() -> Mask:
        bias = given and _for_every_key(op, node, given, key)
        conditions = []
        if bias is not None and bias.dtype == ir.DataType.BOOL:
            conditions.append(bias)
            bias = None
        offset = past and size_of(op, past, 2)
        if lengths is not None:
            ends = op.Reshape(lengths, [-1, 1, 1, 1])
            conditions.append(op.Less(count_up(op, size_of(op, key, 2)), op.Cast(ends, to=ir.DataType.INT32)))
            offset = op.Sub(ends, size_of(op, query, 2))
        if is_causal:
            conditions.append(fused.not_later(op, query, key, offset))
        for condition in conditions[1:]:
            conditions[0] = op.And(conditions[0], condition)
        if conditions:
            bias = op.Where(conditions[0], bias or op.constant(0.0), -math.inf)
        assert bias is not None
        lowest = np.finfo(np.float16).min if dtype == ir.DataType.FLOAT16 else masks.LOWEST
        return masks.from_bias(op, bias, dtype, empty_from=float(lowest))

    sizes = (axis_identity(query, 2), axis_identity(key, 2)) if is_causal or lengths else ()
    return shared(op, node, ("standard mask", given, lengths, is_causal, bool(past), sizes, dtype), make), False


def _for_every_key(op: Writer, node: ir.Node, mask: ir.Value, key: ir.Value) -> ir.Value:
    """Beside `nonpad_kv_seqlen` a mask may be shorter than the cache, and hides the keys that it does not reach."""
    if operands(node, 7)[6] is None:
        return masks.unexpanded(op, node, mask)
    missing = op.Sub(size_of(op, key, 2), size_of(op, mask, -1))
    return op.Pad(mask, op.Concat([0], missing, axis=0), False if mask.dtype == ir.DataType.BOOL else -math.inf, [-1])
