"""ONNX's own Attention in 16 bits, with its mask, its past and its causal flag in the form that TensorRT fuses."""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.lowerings.attention import fused, kv_cache, masks
from trt_ep.graph.lowerings.attention.masks import Mask
from trt_ep.graph.lowerings.attention.operands import grouped, head_count, with_head_count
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
    query_heads = attribute(node, "q_num_heads") if is_joined else 1
    key_heads = attribute(node, "kv_num_heads") if is_joined else 1
    head_size = _per_head(query, query_heads)
    value_size = _per_head(value, key_heads)
    obstacle = _obstacle(node) or fused.size_obstacle(head_size, value_size)
    if obstacle:
        op.note_unchanged(f"{NOT_FUSED}: {obstacle}")
        return None
    assert head_size
    assert value_size

    if is_joined:
        query = split_heads(op, query, query_heads, head_size)
        key = split_heads(op, key, key_heads, head_size)
        value = split_heads(op, value, key_heads, value_size)
    if past_key is not None:
        key = op.Concat(past_key, key, axis=2)
        value = op.Concat(past_value, value, axis=2)
    presents = [key, value]

    key, value = grouped(key, value)
    query, key, value = (with_head_count(op, each, head_count(each)) for each in (query, key, value))
    mask, is_causal = _mask(op, node, query, key)
    if lengths is not None:
        lengths = op.cast(lengths, ir.DataType.INT32)
        if not op.target.has_key_value_lengths:
            key = kv_cache.cleared_from(op, key, lengths)
            value = kv_cache.cleared_from(op, value, lengths)
            lengths = None

    heads = fused.Heads(query, key, value, head_size, value_size)
    scale = attribute(node, "scale", 1 / math.sqrt(head_size))
    result = fused.attend(op, heads, scale, mask, when_empty=0, is_causal=is_causal, lengths=lengths)
    if is_joined:
        result = join_heads(op, result, query_heads * value_size)
    return [result, *presents]


def _per_head(operand: ir.Value, heads: int) -> int | None:
    """Returns the number of channels in each of the heads on the last axis, or None if it is not fixed."""
    width = fixed_size(operand, -1)
    return width // heads if width else None


def _obstacle(node: ir.Node) -> str | None:
    """Returns why the node cannot be fused, its head sizes aside, or None if it can."""
    query, _, value = required(node, 3)
    has_window = any(name.endswith("window_size") and each.value >= 0 for name, each in node.attributes.items())
    if attribute(node, "softcap") or has_window or any(map(is_used, node.outputs[3:])):
        return "it has a softcap, a window or an output of scores"
    if query.dtype != value.dtype:
        return "its queries and values differ in type"
    if NodeContext(node).levels_to_expand:
        return "TensorRT refuses its Attention operator in this form"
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
    lowest = float(np.finfo(np.float16).min) if dtype == ir.DataType.FLOAT16 else masks.LOWEST

    def make() -> Mask:
        return masks.from_bias(op, _bias(op, node, query, key), dtype, empty_from=lowest)

    sizes = (axis_identity(query, 2), axis_identity(key, 2)) if is_causal or lengths else ()
    return shared(op, node, ("standard mask", given, lengths, is_causal, bool(past), sizes, dtype), make), False


def _bias(op: Writer, node: ir.Node, query: ir.Value, key: ir.Value) -> ir.Value:
    """Returns one bias that stands for the node's mask, lengths and causal flag."""
    given, past, _, lengths = operands(node, 7)[3:]
    conditions = []
    bias = None
    if given is not None and given.dtype == ir.DataType.BOOL:
        conditions.append(_for_every_key(op, node, given, key))
    elif given is not None:
        bias = _for_every_key(op, node, given, key)

    offset = size_of(op, past, 2) if past is not None else None
    if lengths is not None:
        ends = op.Reshape(lengths, [-1, 1, 1, 1])
        conditions.append(op.Less(count_up(op, size_of(op, key, 2)), op.Cast(ends, to=ir.DataType.INT32)))
        offset = op.Sub(ends, size_of(op, query, 2))
    if attribute(node, "is_causal"):
        conditions.append(fused.not_later(op, query, key, offset))

    bias = bias or op.constant(0.0)
    if not conditions:
        return bias
    return op.Where(functools.reduce(op.And, conditions), bias, -math.inf)


def _for_every_key(op: Writer, node: ir.Node, mask: ir.Value, key: ir.Value) -> ir.Value:
    """Returns the mask with an entry for every key.

    Beside `nonpad_kv_seqlen` a mask may be shorter than the cache, and then hides the keys that it does not reach.
    """
    if operands(node, 7)[6] is None:
        return masks.unexpanded(op, node, mask)
    missing = op.Sub(size_of(op, key, 2), size_of(op, mask, -1))
    hidden = False if mask.dtype == ir.DataType.BOOL else -math.inf
    return op.Pad(mask, op.Concat([0], missing, axis=0), hidden, [-1])
