"""Reduces runs of rows whose bounds are known only during a run.

TensorRT has no such layer, and no scatter with a reduction. A difference of running sums would lose small rows beside
large ones, and spread a NaN to all later runs. A product with a mask would grow with runs times rows.
"""

from __future__ import annotations

import math
from typing import Literal

import onnx_ir as ir

from trt_ep.graph.lowerings.single_precision import widened
from trt_ep.graph.rewrite import Writer

Combination = Literal["Add", "Max", "Min"]
_NEUTRAL = {"Add": 0.0, "Max": -math.inf, "Min": math.inf}


def reduce_segments(op: Writer, rows: ir.Value, starts: ir.Value, lengths: ir.Value, how: Combination) -> ir.Value:
    """Returns `rows[start : start + length]` reduced along axis 0 for each segment, in at least float32.

    A loop makes one trip for each bit of the greatest length. In each, `spans` has the reduction of the `width` rows
    from every row on, and a segment takes the span at its start if its length has that bit.
    """
    rank = len(rows.shape or ())
    rows = widened(op, rows)
    neutral = op.constant(_NEUTRAL[how], rows.dtype)
    row_shape = [op.Shape(rows, start=1)] if rank > 1 else []
    row_count = op.Gather(op.Shape(rows), 0)
    positions = op.Range(0, op.Add(row_count, 1), 1)

    def double(
        inside: Writer, _: ir.Value, totals: ir.Value, spans: ir.Value, at: ir.Value, left: ir.Value, width: ir.Value
    ) -> list[ir.Value]:
        combine = getattr(inside, how)
        later_bits = inside.Div(left, 2)
        bit = inside.Sub(left, inside.Mul(later_bits, 2))
        taken = inside.Where(inside.Equal(bit, 1), at, row_count)
        following = inside.Min(inside.Add(positions, width), row_count)
        return [
            _any_left(inside, later_bits),
            combine(totals, inside.Gather(spans, taken)),
            combine(spans, inside.Gather(spans, following)),
            inside.Add(at, inside.Mul(bit, width)),
            later_bits,
            inside.Mul(width, 2),
        ]

    totals = op.Expand(neutral, op.Concat(op.Shape(starts), *row_shape, axis=0))
    totals.shape = ir.Shape([None, *(rows.shape or ())[1:]])
    # The extra row is what a segment takes when its length lacks the bit, and what follows the last row.
    spans = op.Concat(rows, op.Expand(neutral, op.Concat(op.constant([1]), *row_shape, axis=0)), axis=0)
    return op.loop(None, _any_left(op, lengths), [totals, spans, starts, lengths, op.constant(1)], double)[0]


def _any_left(op: Writer, lengths: ir.Value) -> ir.Value:
    return op.Greater(op.ReduceSum(lengths, keepdims=0), 0)
