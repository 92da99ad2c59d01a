"""Writes ONNX's Attention in the form for which TensorRT has one kernel, which never writes the scores out."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.attention import masks
from trt_ep.graph.lowerings.attention.masks import Mask
from trt_ep.graph.lowerings.heads import Size, axis_identity, count_up, shape_from, shared, size_of
from trt_ep.graph.nodes import made_by
from trt_ep.graph.rewrite import Writer
from trt_ep.graph.types import static_sizes

NARROW_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_LOGIC = ("And", "Or", "Not", "Cast", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_HEAD_SIZES = range(12, 257, 4)


class Heads(NamedTuple):
    """The operands of attention, each as [batch, heads, length, head_size]."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    head_size: int
    value_size: int


def type_obstacle(node: ir.Node, dtype: ir.DataType | None) -> str | None:
    """Returns why TensorRT has no fused kernel for attention of this type, or None if it has one."""
    if dtype in NARROW_TYPES or (dtype == ir.DataType.FLOAT and node.meta.get("half")):
        return None
    return 'TensorRT fuses it only in 16 bits, which precision="fp16" asks for'


def size_obstacle(*sizes: Size | None) -> str | None:
    """Returns why TensorRT has no fused kernel for heads of these sizes, or None if it has one."""
    if not all(isinstance(size, int) for size in sizes):
        return "the size of its heads is not fixed"
    if any(isinstance(size, int) and size > _HEAD_SIZES[-1] for size in sizes):
        return f"its heads have more than {_HEAD_SIZES[-1]} channels"
    return None


def fits_kernel(head_size: int, value_size: int) -> bool:
    """Whether the kernel takes heads of these sizes without padding."""
    return head_size == value_size and head_size in _HEAD_SIZES


def attend(
    op: Writer,
    heads: Heads,
    scale: float,
    mask: Mask,
    when_empty: float = math.nan,
    is_causal: bool = False,
    lengths: ir.Value | None = None,
) -> ir.Value:
    """Writes the attention, and returns its result as [batch, heads, queries, value_size].

    Args:
        when_empty: The result of a query for which the model hides every key.
        is_causal: Sets TensorRT's causal flag. Take it from `causal`.
        lengths: The int32 count of keys in each row of the batch. The kernel skips the rest, which `mask` must hide.
    """
    # The builder crashes if one tensor is the keys of two attentions, or both the queries and the keys of one. Its
    # parser multiplies both by the root of the scale, so a scale of their own makes them different tensors.
    earlier_uses = op.model.meta.setdefault("attention keys", Counter())
    own_scale = 1 + (earlier_uses[heads.key] + (heads.query is heads.key)) / 16
    earlier_uses[heads.key] += 1 + (heads.query is heads.key)
    query = op.Mul(heads.query, scale / own_scale)
    if mask.is_flat is not None:
        query = op.Where(mask.is_flat, 0, query)

    size = max(heads.head_size, heads.value_size)
    if size not in _HEAD_SIZES:
        size = max(16, -(-size // 8) * 8)
    operands = [
        _padded(op, query, size - heads.head_size),
        _padded(op, heads.key, size - heads.head_size),
        _padded(op, heads.value, size - heads.value_size),
    ]
    settings = {"scale": own_scale, "is_causal": 1 if is_causal else None}
    if lengths is None:
        result = op.Attention(*operands, mask.added, **settings)
    else:
        inputs = [*operands, mask.added, None, None, op.Cast(lengths, to=ir.DataType.INT64)]
        node = op.node("Attention", inputs, settings, version=24)
        node.meta["has_lengths"] = True
        result = node.outputs[0]

    if size != heads.value_size:
        result = op.Slice(result, [0], [heads.value_size], [3])
    return result if mask.is_empty is None else op.Where(mask.is_empty, when_empty, result)


def attend_through_dense_mask(
    op: Writer, heads: Heads, scale: float, visible: ir.Value, hidden: float, zeroes_nan: bool
) -> ir.Value:
    """Writes attention out in the one form for which TensorRT fuses a mask of bools, and returns its result.

    ONNX's Attention would turn the mask into float16, which doubles the largest tensor that is written out.
    TensorRT fuses this form only if it can prove that all sizes agree, which the Reshapes here show it.
    """
    leading = op.Shape(heads.query, end=2)
    key = op.Reshape(heads.key, op.Concat(leading, op.Shape(heads.key, start=2), axis=0), allowzero=1)
    value = op.Reshape(heads.value, op.Shape(key), allowzero=1)
    visible = _fitted(op, visible, [size_of(op, heads.query, 0), 1, size_of(op, heads.query, 2), size_of(op, key, 2)])
    query = op.Mul(heads.query, scale)
    transposed = op.Transpose(key, perm=[0, 1, 3, 2])

    first = len(op.nodes)
    lowest = float(np.finfo(np.float16).min)
    weights = op.Softmax(op.Where(visible, op.MatMul(query, transposed), hidden if hidden == -math.inf else lowest))
    if zeroes_nan and hidden == -math.inf:
        weights = op.Where(op.IsNaN(weights), 0, weights)
    result = op.MatMul(weights, value)
    for each in op.nodes[first:]:
        each.meta["is_fused"] = True
    return result


def causal(op: Writer, node: ir.Node, query: ir.Value, key: ir.Value) -> tuple[Mask, bool]:
    """Returns the mask and the causal flag with which query i sees keys 0 to i, and no others.

    Torch-TensorRT reports wrong answers from the flag for 512 keys or more, in TensorRT 10 and TensorRT-RTX.
    """
    if op.target.trusts_causal_flag:
        return Mask(), True

    def make() -> Mask:
        assert query.dtype is not None
        return masks.never_empty(op, not_later(op, query, key), query.dtype)

    return shared(op, node, ("causal", axis_identity(query, 2), axis_identity(key, 2), query.dtype), make), False


def not_later(op: Writer, query: ir.Value, key: ir.Value, offset: ir.Value | None = None) -> ir.Value:
    """Returns, as [..., queries, keys], whether a key comes no later than the query. `offset` is the first query's."""
    position = op.Unsqueeze(count_up(op, size_of(op, query, 2)), [1])
    if offset is not None:
        position = op.Add(position, op.cast(offset, ir.DataType.INT32))
    return op.LessOrEqual(count_up(op, size_of(op, key, 2)), position)


def _fitted(op: Writer, visible: ir.Value, sizes: list[Size]) -> ir.Value:
    """Returns the mask with the sizes of the scores. TensorRT writes out what is expanded, so each term is alone."""
    if node := made_by(visible, *_LOGIC):
        terms = [_fitted(op, term, sizes) for term in node.inputs if term is not None]
        return op.node(node.op_type, terms, dict(node.attributes)).outputs[0]
    own = static_sizes(visible)
    own = [None] * 4 if own is None else [1] * (4 - len(own)) + own
    shape = shape_from(op, *(1 if known == 1 else size for known, size in zip(own, sizes, strict=True)))
    return op.Reshape(op.Expand(visible, shape), shape, allowzero=1)


def _padded(op: Writer, heads: ir.Value, channels: int) -> ir.Value:
    """Channels of zeros change no score, and give the heads a size that the kernel has."""
    return op.Pad(heads, [0, 0, 0, 0, 0, 0, 0, channels]) if channels else heads
