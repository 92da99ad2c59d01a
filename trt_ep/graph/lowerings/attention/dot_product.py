"""Scaled dot-product attention, for the lowerings of ONNX Runtime's operators that hold one.

It is fused where TensorRT has a kernel. Elsewhere it is written out in float32, as ONNX Runtime computes it.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.lowerings.attention import fused, masks
from trt_ep.graph.lowerings.attention.masks import Mask
from trt_ep.graph.lowerings.heads import Size, shape_from, size_of
from trt_ep.graph.rewrite import Writer
from trt_ep.spec.wording import NOT_FUSED

_FLOAT = ir.DataType.FLOAT


class Attended(NamedTuple):
    """An attention's result, and its [batch, heads, queries, keys] before and after Softmax if it is not fused."""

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
    def obstacle(self) -> str | None:
        """Why TensorRT has no fused kernel for it, or None if it has one."""
        if self.softcap or self.sink or self.gives_scores:
            return "it has a softcap, sinks or an output of scores"
        return fused.type_obstacle(self.node, self.query.dtype) or fused.size_obstacle(self.head_size, self.value_size)

    @property
    def is_fused(self) -> bool:
        """Whether TensorRT has one kernel for it."""
        return self.obstacle is None

    def mask(self, visible: ir.Value | None, *biases: ir.Value | None, hidden: float = -math.inf) -> Mask:
        """Returns the mask for the sum of the biases, with `hidden` for the keys that are not `visible`.

        Each query must see some key.
        """
        op = self.op
        assert self.query.dtype is not None
        terms = [op.cast(bias, _FLOAT) for bias in biases if bias is not None]
        total = functools.reduce(op.Add, terms) if terms else None
        if visible is not None and total is None and self.is_fused:
            return masks.never_empty(op, visible, self.query.dtype)
        if visible is not None:
            total = op.Where(visible, total or op.constant(0.0), hidden)
        if total is None or not self.is_fused:
            return Mask(total)
        return masks.from_bias(op, total, self.query.dtype)

    def attend(
        self, key: ir.Value, value: ir.Value, mask: Mask, is_causal: bool = False, lengths: ir.Value | None = None
    ) -> Attended:
        """Writes the attention, and returns its results.

        Only a fused kernel takes `is_causal` and `lengths`, which `fused.attend` describes.
        """
        op = self.op
        scale = self.node.attributes.get_float("scale")
        if not self.is_fused:
            op.notes.append(f"{NOT_FUSED}: {self.obstacle}")
            query = op.Mul(op.cast(self.query, _FLOAT), scale or self._usual_scale())
            return self._written_out(query, op.cast(key, _FLOAT), value, mask.added)
        assert isinstance(self.head_size, int)
        assert isinstance(self.value_size, int)
        heads = fused.Heads(self.query, key, value, self.head_size, self.value_size)
        scale = scale or 1 / math.sqrt(self.head_size)
        return Attended(fused.attend(op, heads, scale, mask, is_causal=is_causal, lengths=lengths))

    def _usual_scale(self) -> float | ir.Value:
        if isinstance(self.head_size, int):
            return 1 / math.sqrt(self.head_size)
        return self.op.Pow(self.op.Cast(self.head_size, to=_FLOAT), -0.5)

    def _written_out(self, query: ir.Value, key: ir.Value, value: ir.Value, mask: ir.Value | None) -> Attended:
        op = self.op
        scores = self._product(query, op.Transpose(key, perm=[0, 1, 3, 2]))
        if self.softcap:
            scores = op.Mul(op.Tanh(op.Div(scores, self.softcap)), self.softcap)
        if mask is not None:
            scores = op.Add(scores, mask)
        if self.sink is None:
            weights = op.Softmax(scores, axis=-1)
        else:
            sink = op.Reshape(op.cast(self.sink, _FLOAT), [1, -1, 1, 1])
            column = op.Expand(sink, shape_from(op, op.Shape(scores, end=3), 1))
            with_sink = op.Softmax(op.Concat(column, scores, axis=3), axis=-1)
            weights = op.Slice(with_sink, [1], [2**31 - 1], [3])
        weights = op.cast(weights, value.dtype)
        return Attended(self._product(weights, value), op.cast(scores, value.dtype), weights)

    def _product(self, per_head: ir.Value, per_group: ir.Value) -> ir.Value:
        """Returns the product of each head's matrix with its group's keys or values.

        The heads of a group become rows of one matrix, so that the keys and values are not repeated.
        """
        op = self.op
        if self.heads == self.kv_heads:
            return op.MatMul(per_head, per_group)
        batch, rows, inner = (size_of(op, per_head, axis) for axis in (0, 2, 3))
        grouped = shape_from(op, batch, self.kv_heads, op.Mul(rows, self.heads // self.kv_heads), inner)
        product = op.MatMul(op.Reshape(per_head, grouped, allowzero=1), per_group)
        return op.Reshape(product, shape_from(op, batch, self.heads, rows, size_of(op, per_group, 3)), allowzero=1)
