"""Lowers a selection by a mask, `x[mask]`, where its length does not reach the result.

The data decides how many positions NonZero gives, and TensorRT-RTX has no such shapes. So the selected rows are moved
to the front of a tensor that has room for all rows, and whoever reads them ignores the rest.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.heads import fixed_size
from trt_ep.graph.lowerings.single_precision import widened
from trt_ep.graph.nodes import attribute, constant, made_by, operands
from trt_ep.graph.rewrite import OPSET, Results, Rules, Writer
from trt_ep.graph.types import element_count, static_sizes

_INT32 = ir.DataType.INT32
_INT64 = ir.DataType.INT64
_NEUTRAL = {"ReduceSum": 0.0, "ReduceMean": 0.0, "ReduceMax": -math.inf, "ReduceMin": math.inf}
# These operators may also run on entries that the mask leaves out, since none of them can fail on floats.
_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Min", "Max", "Clip", "Sqrt", "Reciprocal", "Exp", "Log"),
    *("Sin", "Cos", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "Erf", "Floor", "Ceil", "Round", "Cast", "Identity"),
)
_MAX_DEPTH = 32

rules = Rules()


class Rows(NamedTuple):
    """Stands for a tensor whose length the data decides. Its row `k` is `rows[k % period]`."""

    rows: ir.Value
    period: ir.Value
    mask: ir.Value | None = None  # The mask that selected the rows, if there is one for each of its true entries.


def mask_of(positions: ir.Value | None) -> ir.Value | None:
    """Returns the mask, if these are the index tuples of a mask's true entries."""
    transpose = made_by(positions, "Transpose")
    if transpose is None or list(attribute(transpose, "perm", (1, 0))) != [1, 0]:
        return None
    search = made_by(transpose.inputs[0], "NonZero")
    mask = search.inputs[0] if search else None
    return mask if mask is not None and mask.shape else None


@rules.on(*_NEUTRAL)
def _reduce_selection(op: Writer, node: ir.Node) -> Results:
    x, given_axes = operands(node, 2)
    if x is None or not x.shape or x.dtype is None or not x.dtype.is_floating_point():
        return None
    listed = attribute(node, "axes", ()) if given_axes is None else constant(given_axes)
    if listed is None or attribute(node, "noop_with_empty_axes"):
        return None
    rank = len(x.shape)
    axes = [int(axis) % rank for axis in np.ravel(listed)] or list(range(rank))
    selection = selected(op, x) if 0 in axes else None
    if selection is None:
        return None
    is_selected = op.Less(op.Range(0, op.Gather(op.Shape(selection.rows), 0), 1), selection.period)
    if rank > 1:
        is_selected = op.Unsqueeze(is_selected, list(range(1, rank)))
    rows = op.Where(is_selected, widened(op, selection.rows), _NEUTRAL[node.op_type])
    kind = "ReduceSum" if node.op_type == "ReduceMean" else node.op_type
    result = op.node(kind, [rows, axes], {"keepdims": attribute(node, "keepdims", 1)}).outputs[0]
    if node.op_type == "ReduceMean":  # ONNX Runtime's mean of no rows is 0.
        count = selection.period
        for axis in sorted(set(axes) - {0}):
            count = op.Mul(count, op.Gather(op.Shape(rows), axis))
        result = op.Div(result, op.cast(op.Max(count, 1), result.dtype))
    return op.cast(result, x.dtype)


def fitted(op: Writer, mask: ir.Value, x: ir.Value) -> ir.Value:
    """Returns the mask as booleans, in the shape of the leading axes of `x`. Positions allow it any other shape."""
    rank = len(mask.shape or ())
    flags = op.cast(mask, ir.DataType.BOOL)
    if element_count(mask) is not None and static_sizes(mask) == (static_sizes(x) or [])[:rank]:
        return flags
    missing = op.Sub(op.Shape(x, end=rank), op.Shape(mask))
    return op.Cast(op.Pad(op.Cast(flags, to=_INT32), op.Concat([0] * rank, missing, axis=0)), to=ir.DataType.BOOL)


def running_count(op: Writer, flags: ir.Value) -> ir.Value:
    """Returns, for each entry in order, how many of those up to it are true."""
    return op.CumSum(op.Reshape(op.Cast(flags, to=_INT32), [-1]), op.constant(0))


def selected(op: Writer, value: ir.Value) -> Rows | None:
    """Returns the rows of `y[mask]`, or of elementwise arithmetic on that. Other rows follow the selected ones."""
    return _selected(op, value, {})


def _selected(op: Writer, value: ir.Value, known: dict[ir.Value, Rows | None], depth: int = 0) -> Rows | None:
    if value not in known:
        known[value] = None
        if fixed_size(value, 0) is not None:
            return None
        if (gather := made_by(value, "GatherND")) and not attribute(gather, "batch_dims"):
            known[value] = _compacted(op, gather)
        elif (node := made_by(value, *_ELEMENTWISE)) and depth < _MAX_DEPTH:
            parts = [_selected(op, each, known, depth + 1) if each else None for each in node.inputs]
            known[value] = _elementwise(op, node, parts)
    return known[value]


def _compacted(op: Writer, gather: ir.Node) -> Rows | None:
    table, positions = gather.inputs
    mask = mask_of(positions)
    if mask is None or table is None or table.shape is None or len(table.shape) < len(mask.shape or ()):
        return None
    flags = op.Reshape(fitted(op, mask, table), [-1])
    size = op.Size(flags)
    places = op.Range(0, size, 1)
    trues_so_far = op.Cast(running_count(op, flags), to=_INT64)
    count = op.ReduceSum(op.Cast(flags, to=_INT64), keepdims=0)
    # The rows that the mask leaves out go behind the others, so that no two rows get the same place.
    targets = op.Where(flags, op.Sub(trues_so_far, 1), op.Add(count, op.Sub(places, trues_so_far)))
    shape = op.Shape(flags)
    if len(table.shape) > len(mask.shape or ()):
        shape = op.Concat(shape, op.Shape(table, start=len(mask.shape or ())), axis=0)
    rows = op.Reshape(table, shape, allowzero=1)
    return Rows(op.ScatterND(rows, op.Unsqueeze(targets, [1]), rows), count, mask)


def _elementwise(op: Writer, node: ir.Node, parts: list[Rows | None]) -> Rows | None:
    """Applies the node to selections by one mask, and to operands that are the same for each row."""
    selections = [part for part in parts if part]
    result = node.outputs[0]
    if len({part.mask for part in selections}) != 1 or result.shape is None or result.dtype is None:
        return None
    if node.op_type in ("Div", "Pow") and not result.dtype.is_floating_point():
        return None
    for value, part in zip(node.inputs, parts, strict=True):
        if value is not None and value.shape is None:
            return None
        spans_rows = value is not None and len(value.shape or ()) == len(result.shape)
        if (part and not spans_rows) or (not part and spans_rows and fixed_size(value, 0) != 1):
            return None
    inputs = [part.rows if part else value for value, part in zip(node.inputs, parts, strict=True)]
    rows = op.node(node.op_type, inputs, dict(node.attributes), version=node.version or OPSET).outputs[0]
    return selections[0]._replace(rows=rows)
