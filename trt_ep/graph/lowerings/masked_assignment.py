"""Lowers `x[mask] = value` and `masked_scatter`, which exporters write as NonZero and ScatterND.

The result has the shape of `x` however many entries are true, so it is a Where. The k-th true entry takes the k-th
update, and a running sum of the mask gives k.
"""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import fixed_size
from trt_ep.graph.lowerings.selections import Rows, fitted, mask_of, running_count, selected
from trt_ep.graph.nodes import attribute, constant, made_by, operands, scalar
from trt_ep.graph.rewrite import Results, Rules, Writer
from trt_ep.graph.types import element_count

_INT32 = ir.DataType.INT32

rules = Rules()


def flattened(value: ir.Value | None) -> ir.Value | None:
    """Returns the tensor of which this is a Reshape to one axis, or None."""
    reshape = made_by(value, "Reshape")
    shape = constant(reshape.inputs[1]) if reshape else None
    return reshape.inputs[0] if reshape and shape is not None and shape.tolist() == [-1] else None


def shortened(value: ir.Value | None) -> ir.Value | None:
    """Returns the tensor of which this is a Slice of the first rows, or None."""
    cut = made_by(value, "Slice")
    if cut is None:
        return None
    whole, start, _, axis, step = operands(cut, 5)
    is_prefix = scalar(start) == 0 and (axis is None or scalar(axis) == 0) and (step is None or scalar(step) == 1)
    return whole if is_prefix else None


@rules.on("ScatterND")
def _assign(op: Writer, node: ir.Node) -> Results:
    x, positions, updates = node.inputs
    mask = mask_of(positions)
    if mask is None or x is None or updates is None or attribute(node, "reduction", "none") != "none":
        return None
    mask_rank = len(mask.shape or ())
    if x.shape is None or len(x.shape) < mask_rank:
        return None
    flags = fitted(op, mask, x)
    chosen = _only_element(op, updates)
    if chosen is None:
        source = _rows_of(op, shortened(updates) or updates)
        if source is None:
            return None
        turns = op.Sub(running_count(op, flags), 1)
        picks = op.Mod(op.Max(turns, 0), op.Max(op.cast(source.period, _INT32), 1))
        chosen = op.Gather(_with_spare_row(op, source.rows), op.Reshape(picks, op.Shape(flags), allowzero=1))
    row_axes = list(range(mask_rank, len(x.shape)))
    return op.Where(op.Unsqueeze(flags, row_axes) if row_axes else flags, chosen, x)


def _with_spare_row(op: Writer, rows: ir.Value) -> ir.Value:
    """Adds a row, so that there is one to read even if the mask has no true entry."""
    rank = len(rows.shape or ())
    return op.Pad(rows, [0] * rank + [1] + [0] * (rank - 1))


def _only_element(op: Writer, updates: ir.Value) -> ir.Value | None:
    """Returns a scalar if all the updates are copies of it."""
    value: ir.Value | None = updates
    while value is not None and element_count(value) != 1:
        if fill := made_by(value, "ConstantOfShape"):
            tensor = attribute(fill, "value")
            return op.constant(0.0 if tensor is None else tensor.numpy().reshape(()), updates.dtype)
        copy = made_by(value, "Expand", "Reshape", "Slice", "Identity")
        value = copy.inputs[0] if copy else None
    return op.Squeeze(value) if value is not None and value.shape else value


def _rows_of(op: Writer, value: ir.Value) -> Rows | None:
    """Returns the rows of the updates, in a tensor whose shape does not depend on the data."""
    if matrix := flattened(value):
        source = _rows_of(op, matrix)
        if source is None:
            return None
        row_size = op.ReduceProd(op.Concat([1], op.Shape(source.rows, start=1), axis=0), keepdims=0)
        return Rows(op.Reshape(source.rows, [-1]), op.Mul(source.period, row_size))
    if expand := made_by(value, "Expand"):
        return _broadcast(op, expand)
    if value.shape is None:
        return None
    if selection := selected(op, value):
        return selection
    rows = value if value.shape else op.Unsqueeze(value, [0])
    return Rows(rows, op.Gather(op.Shape(rows), 0))


def _broadcast(op: Writer, expand: ir.Node) -> Rows | None:
    """Broadcasts each row, and leaves the repeating of the rows to the remainder by their period."""
    value, shape = expand.inputs
    rank = fixed_size(shape, 0)
    if value is None or value.shape is None or not rank or len(value.shape) > rank:
        return None
    row_shape: list[ir.Value | None] = []
    if rank > 1:
        joined = made_by(shape, "Concat")
        is_count_apart = joined is not None and fixed_size(joined.inputs[0], 0) == 1
        row_shape = list(joined.inputs[1:]) if joined and is_count_apart else [op.Slice(shape, [1], [rank])]
    source = _rows_of(op, value) if len(value.shape) == rank else Rows(value, op.constant(1))
    if source is None:
        return None
    return Rows(op.Expand(source.rows, op.Concat(op.constant([1]), *row_shape, axis=0)), source.period)
