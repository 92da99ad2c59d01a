"""Scaled dot-product attention, for the lowerings of every operator that holds one.

It is ONNX's Attention where TensorRT has a fused kernel. Elsewhere it is written out, which is all that TensorRT could
do with the operator, and that only when a flag that ONNX cannot hold is set.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import Size, fixed_size, shape_from, size_of
from trt_ep.graph.rewrite import Writer

_FUSED_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FUSED_HEAD_SIZES = range(12, 257, 4)
# A fused kernel's mask is in float16. It stays finite, since a block of keys that are all at -inf can give NaN.
_LARGEST_BIAS = 16384.0
_HIDDEN = -49152.0


class Attended(NamedTuple):
    """The result, and the [batch, heads, queries, keys] before and after softmax, which a fused kernel lacks."""

    result: ir.Value
    scores: ir.Value | None = None
    weights: ir.Value | None = None


@dataclass
class DotProduct:
    """One node's attention. All its tensors are [batch, heads, length, head_size]."""

    op: Writer
    node: ir.Node
    query: ir.Value
    heads: int
    kv_heads: int
    head_size: Size
    value_size: Size
    softcap: float = 0.0
    sink: ir.Value | None = None
    """For each head, the score of one more key, whose value is zero."""
    gives_scores: bool = False

    @property
    def is_fused(self) -> bool:
        """Whether TensorRT has one kernel for it."""
        in_half = self.node.meta.get("half") or self.query.dtype in _FUSED_TYPES
        sizes_fit = self.head_size in _FUSED_HEAD_SIZES and self.value_size == self.head_size
        is_one_query = fixed_size(self.query, 2) == 1
        return bool(in_half and sizes_fit and not is_one_query and not (self.softcap or self.sink or self.gives_scores))

    @property
    def mask_type(self) -> ir.DataType:
        """The type in which masks are added to the scores."""
        return self.query.dtype if self.query.dtype and self.is_fused else ir.DataType.FLOAT

    def penalty(self, amount: float) -> ir.Value:
        """A constant to add to scores, made small enough for `mask_type`."""
        limit = _LARGEST_BIAS if self.is_fused else math.inf
        return self.op.constant(min(max(amount, -limit), limit), self.mask_type)

    def mask(self, visible: ir.Value | None, *biases: ir.Value | None, hidden: float = -math.inf) -> ir.Value | None:
        """What is added to the scores. Keys that are not `visible` get `hidden` in place of the biases."""
        op, total = self.op, None
        for bias in (op.cast(each, self.mask_type) for each in biases if each is not None):
            total = bias if total is None else op.Add(total, bias)
        if total is not None and self.is_fused:
            total = op.Clip(total, -_LARGEST_BIAS, _LARGEST_BIAS)
        if visible is None:
            return total
        return op.Where(visible, total or self.penalty(0), _HIDDEN if self.is_fused else hidden)

    def attend(self, key: ir.Value, value: ir.Value, mask: ir.Value | None, is_causal: bool = False) -> Attended:
        """Writes the attention. `mask` comes from that method, and a fused kernel takes `is_causal` in its place."""
        op, query, scale = self.op, self.query, self.node.attributes.get_float("scale")
        if not self.is_fused:
            return self._written_out(op.Mul(query, scale or self._usual_scale()), key, value, mask)
        if scale and scale < 0:  # Attention takes the root of its scale.
            query, scale = op.Neg(query), -scale
        settings = {"scale": scale or self._usual_scale(), "is_causal": 1 if is_causal else None}
        return Attended(op.Attention(query, key, value, mask, **settings))

    def _usual_scale(self) -> float | ir.Value:
        if isinstance(self.head_size, int):
            return 1 / math.sqrt(self.head_size)
        return self.op.cast(self.op.Pow(self.op.Cast(self.head_size, to=ir.DataType.FLOAT), -0.5), self.query.dtype)

    def _written_out(self, query: ir.Value, key: ir.Value, value: ir.Value, mask: ir.Value | None) -> Attended:
        op = self.op
        scores = op.cast(self._product(query, op.Transpose(key, perm=[0, 1, 3, 2])), ir.DataType.FLOAT)
        if self.softcap:
            scores = op.Mul(op.Tanh(op.Div(scores, self.softcap)), self.softcap)
        if mask is not None:
            scores = op.Add(scores, mask)
        if self.sink is None:
            weights = op.Softmax(scores, axis=-1)
        else:
            sink = op.Reshape(op.cast(self.sink, ir.DataType.FLOAT), [1, -1, 1, 1])
            column = op.Expand(sink, shape_from(op, op.Shape(scores, end=3), 1))
            weights = op.Slice(op.Softmax(op.Concat(column, scores, axis=3), axis=-1), [1], [2**31 - 1], [3])
        weights = op.cast(weights, value.dtype)
        return Attended(self._product(weights, value), op.cast(scores, value.dtype), weights)

    def _product(self, per_head: ir.Value, per_group: ir.Value) -> ir.Value:
        """The heads of a group become rows of one matrix, so that their keys and values are not repeated."""
        op = self.op
        if self.heads == self.kv_heads:
            return op.MatMul(per_head, per_group)
        batch, rows, inner = (size_of(op, per_head, axis) for axis in (0, 2, 3))
        grouped = shape_from(op, batch, self.kv_heads, op.Mul(rows, self.heads // self.kv_heads), inner)
        product = op.MatMul(op.Reshape(per_head, grouped, allowzero=1), per_group)
        return op.Reshape(product, shape_from(op, batch, self.heads, rows, size_of(op, per_group, 3)), allowzero=1)
