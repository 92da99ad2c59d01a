"""Lowers `x[mask] = value` and `masked_scatter`, which exporters write as NonZero and ScatterND.

The data decides how many positions NonZero gives, and TensorRT-RTX has no such shapes. The result has the shape of `x`
all the same, so it is a Where. The k-th true entry takes the k-th update, and a running sum of the mask gives k.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import fixed_size
from trt_ep.graph.nodes import attribute, constant, made_by, operands, scalar
from trt_ep.graph.rewrite import OPSET, Results, Rules, Writer
from trt_ep.graph.types import element_count, static_sizes

_INT32 = ir.DataType.INT32
_INT64 = ir.DataType.INT64
# These operators may also run on entries that the mask leaves out, since none of them can fail on floats.
_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Min", "Max", "Clip", "Sqrt", "Reciprocal", "Exp", "Log"),
    *("Sin", "Cos", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "Erf", "Floor", "Ceil", "Round", "Cast", "Identity"),
)
_MAX_DEPTH = 32

rules = Rules()


class _Rows(NamedTuple):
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
    flags = _fitted(op, mask, x)
    chosen = _only_element(op, updates)
    if chosen is None:
        source = _rows_of(op, shortened(updates) or updates)
        if source is None:
            return None
        turns = op.Sub(_running_count(op, flags), 1)
        picks = op.Mod(op.Max(turns, 0), op.Max(op.cast(source.period, _INT32), 1))
        chosen = op.Gather(_with_spare_row(op, source.rows), op.Reshape(picks, op.Shape(flags), allowzero=1))
    row_axes = list(range(mask_rank, len(x.shape)))
    return op.Where(op.Unsqueeze(flags, row_axes) if row_axes else flags, chosen, x)


def _fitted(op: Writer, mask: ir.Value, x: ir.Value) -> ir.Value:
    """Returns the mask as booleans, in the shape of the leading axes of `x`. Positions allow it any other shape."""
    rank = len(mask.shape or ())
    flags = op.cast(mask, ir.DataType.BOOL)
    if element_count(mask) is not None and static_sizes(mask) == (static_sizes(x) or [])[:rank]:
        return flags
    missing = op.Sub(op.Shape(x, end=rank), op.Shape(mask))
    return op.Cast(op.Pad(op.Cast(flags, to=_INT32), op.Concat([0] * rank, missing, axis=0)), to=ir.DataType.BOOL)


def _running_count(op: Writer, flags: ir.Value) -> ir.Value:
    return op.CumSum(op.Reshape(op.Cast(flags, to=_INT32), [-1]), op.constant(0))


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


def _rows_of(op: Writer, value: ir.Value) -> _Rows | None:
    """Returns the rows of the updates, in a tensor whose shape does not depend on the data."""
    if matrix := flattened(value):
        source = _rows_of(op, matrix)
        if source is None:
            return None
        row_size = op.ReduceProd(op.Concat([1], op.Shape(source.rows, start=1), axis=0), keepdims=0)
        return _Rows(op.Reshape(source.rows, [-1]), op.Mul(source.period, row_size))
    if expand := made_by(value, "Expand"):
        return _broadcast(op, expand)
    if value.shape is None:
        return None
    selected = _selected(op, value, {})
    if selected:
        return selected
    rows = value if value.shape else op.Unsqueeze(value, [0])
    return _Rows(rows, op.Gather(op.Shape(rows), 0))


def _broadcast(op: Writer, expand: ir.Node) -> _Rows | None:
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
    source = _rows_of(op, value) if len(value.shape) == rank else _Rows(value, op.constant(1))
    if source is None:
        return None
    return _Rows(op.Expand(source.rows, op.Concat(op.constant([1]), *row_shape, axis=0)), source.period)


def _selected(op: Writer, value: ir.Value, known: dict[ir.Value, _Rows | None], depth: int = 0) -> _Rows | None:
    """Returns the rows of `y[mask]`, or of elementwise arithmetic on that. Other rows follow the selected ones."""
    if value not in known:
        known[value] = None
        if (gather := made_by(value, "GatherND")) and not attribute(gather, "batch_dims"):
            known[value] = _compacted(op, gather)
        elif (node := made_by(value, *_ELEMENTWISE)) and depth < _MAX_DEPTH:
            parts = [_selected(op, each, known, depth + 1) if each else None for each in node.inputs]
            known[value] = _elementwise(op, node, parts)
    return known[value]


def _compacted(op: Writer, gather: ir.Node) -> _Rows | None:
    table, positions = gather.inputs
    mask = mask_of(positions)
    if mask is None or table is None or table.shape is None or len(table.shape) < len(mask.shape or ()):
        return None
    flags = op.Reshape(_fitted(op, mask, table), [-1])
    size = op.Size(flags)
    places = op.Range(0, size, 1)
    trues_so_far = op.Cast(_running_count(op, flags), to=_INT64)
    count = op.ReduceSum(op.Cast(flags, to=_INT64), keepdims=0)
    # The rows that the mask leaves out go behind the others, so that no two rows get the same place.
    targets = op.Where(flags, op.Sub(trues_so_far, 1), op.Add(count, op.Sub(places, trues_so_far)))
    shape = op.Shape(flags)
    if len(table.shape) > len(mask.shape or ()):
        shape = op.Concat(shape, op.Shape(table, start=len(mask.shape or ())), axis=0)
    rows = op.Reshape(table, shape, allowzero=1)
    return _Rows(op.ScatterND(rows, op.Unsqueeze(targets, [1]), rows), count, mask)


def _elementwise(op: Writer, node: ir.Node, parts: list[_Rows | None]) -> _Rows | None:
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
