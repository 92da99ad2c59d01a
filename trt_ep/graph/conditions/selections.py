"""The conditions of a GatherND or ScatterND at a mask's true entries, whose lowering has no positions to check."""

from __future__ import annotations

import math

import onnx_ir as ir

from trt_ep.graph.conditions.requirements import Requirements
from trt_ep.graph.lowerings.heads import fixed_size
from trt_ep.graph.lowerings.masked_assignment import flattened, shortened
from trt_ep.graph.lowerings.selections import mask_of
from trt_ep.graph.nodes import made_by, operands
from trt_ep.graph.rewrite import Writer, sketch
from trt_ep.spec.conditions import Sum

_INT64 = ir.DataType.INT64


def assigns_through_mask(node: ir.Node) -> bool:
    """Returns whether the node is the scatter of `x[mask] = values`."""
    return node.op_type == "ScatterND" and mask_of(operands(node, 2)[1]) is not None


def state_conditions(need: Requirements, node: ir.Node, mask: ir.Value) -> None:
    """Requires that the true entries lie within the tensor, and that a scatter has an update for each."""
    table, _, updates = operands(node, 3)
    with sketch(need.model, node) as op:
        for axis in range(len(mask.shape or ())):
            _within(need, op, mask, table, axis)
        if updates is not None:
            _one_update_each(need, op, mask, updates)


def _within(need: Requirements, op: Writer, mask: ir.Value, table: ir.Value | None, axis: int) -> None:
    size = need.trace.size(mask, axis)
    room = need.trace.size(table, axis)
    if size is None or room is None or (room - size).is_never_negative:
        return
    places = op.Range(1, op.Add(op.Gather(op.Shape(mask), axis), 1), 1)
    later_axes = list(range(1, len(mask.shape or ()) - axis))
    flags = op.cast(mask, ir.DataType.BOOL)
    reached = need.trace.extremes(op.Where(flags, op.Unsqueeze(places, later_axes) if later_axes else places, 0))
    need.any_of("a mask that lies within its tensor", (size, room), (reached and reached.greatest, room))


def _one_update_each(need: Requirements, op: Writer, mask: ir.Value, updates: ir.Value) -> None:
    why = "an update for each true entry of its mask"
    if source := shortened(updates):  # masked_scatter takes as many as it needs.
        need.at_most(_true_count(need, op, mask), _length(need, source), why)
    elif expand := made_by(flattened(updates) or updates, "Expand"):
        rows, shape = expand.inputs
        length = need.trace.size(rows, 0)
        if rows is not None and length and len(rows.shape or ()) == fixed_size(shape, 0):
            wanted = _first_size(need, op, shape) if flattened(updates) else _true_count(need, op, mask)
            # A single row is repeated, and any other number of rows must be the right one.
            need.any_of(why, (length, Sum(1)), (length, wanted))
            need.any_of(why, (wanted, length), (length, Sum(1)))
            need.any_of(why, (Sum(1), length), (wanted, length))
    else:
        need.equal(_true_count(need, op, mask), _length(need, updates), why)


def _first_size(need: Requirements, op: Writer, shape: ir.Value | None) -> Sum | None:
    """Returns the number of rows that the dynamo exporter counts from the mask, as the first entry of a shape."""
    joined = made_by(shape, "Concat")
    found = need.trace.extremes(op.Gather(joined.inputs[0] if joined else shape, 0))
    return found.least if found and found.least.depends_on_inputs else None


def _length(need: Requirements, updates: ir.Value) -> Sum | None:
    """Returns the size of the first axis. That of a flattened tensor is known if at most one of its axes is free."""
    whole = flattened(updates)
    if whole is None or whole.shape is None:
        return need.trace.size(updates, 0)
    sizes = [need.trace.size(whole, axis) for axis in range(len(whole.shape))]
    fixed = [size.constant for size in sizes if size is not None and not size.terms]
    free = [size for size in sizes if size is None or size.terms] or [Sum(1)]
    return free[0] * math.prod(fixed) if len(free) == 1 and free[0] is not None else None


def _true_count(need: Requirements, op: Writer, mask: ir.Value) -> Sum | None:
    """Counts a mask before it is expanded over a fixed number of features, which spares the host a large tensor."""
    copies = 1
    while (expand := made_by(mask, "Expand")) and (smaller := expand.inputs[0]):
        factor = _copies_made(need, smaller, mask)
        if factor is None:
            break
        copies *= factor
        mask = smaller
    count = need.trace.extremes(op.ReduceSum(op.Cast(op.cast(mask, ir.DataType.BOOL), to=_INT64), keepdims=0))
    return count and count.least * copies


def _copies_made(need: Requirements, smaller: ir.Value, expanded: ir.Value) -> int | None:
    """Returns how often an Expand repeats each entry, or None if that is not fixed."""
    if smaller.shape is None or expanded.shape is None or len(smaller.shape) != len(expanded.shape):
        return None
    copies = 1
    for axis in range(len(expanded.shape)):
        before = need.trace.size(smaller, axis)
        after = need.trace.size(expanded, axis)
        if before == Sum(1) and after is not None and not after.terms:
            copies *= after.constant
        elif before is None or before != after:
            return None
    return copies
