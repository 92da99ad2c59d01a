"""The conditions of the legacy exporter's EmbeddingBag, which looks its ids up inside a loop, one bag at a time."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.conditions.requirements import Requirements
from trt_ep.graph.lowerings.loops import TripCounter
from trt_ep.graph.nodes import attribute, made_by, op_of, operands, scalar
from trt_ep.graph.rewrite import sketch


def state_conditions(need: Requirements, loop: ir.Node) -> None:
    """Requires that the ids in the bags lie within the table. Ids before the first bag or after the last are free."""
    body: ir.Graph = attribute(loop, "body")
    for lookup in body:
        table, bag = operands(lookup, 2)
        cut = made_by(bag, "Slice")
        if op_of(lookup) != "Gather" or cut is None or table is None or table.graph is body:
            continue
        ids, start, end, axis, step = operands(cut, 5)
        offsets = _read_in_turn(start, body)
        following = made_by(_read_in_turn(end, body), "Slice")
        if ids is None or ids.graph is body or scalar(axis) != 0 or step is not None:
            continue
        if following is None or following.inputs[0] is not offsets or scalar(following.inputs[1]) != 1:
            continue
        with sketch(need.model, loop) as op:
            if TripCounter(op, loop, []).count() is None:
                return
            # Each bag starts where the one before it ends, so together they hold every id between these two offsets.
            first = op.Gather(offsets, [0])
            last = op.Gather(offsets, op.Reshape(loop.inputs[0], [1]))
            in_bags = need.trace.extremes(op.Slice(ids, first, last, [0]))
            need.within(in_bags, need.trace.size(table, attribute(lookup, "axis", 0)), may_be_negative=True)


def _read_in_turn(bound: ir.Value | None, body: ir.Graph) -> ir.Value | None:
    """Returns the vector from outside the loop of which each trip takes the next entry as this bound."""
    unsqueeze = made_by(bound, "Unsqueeze")
    pick = made_by(unsqueeze.inputs[0], "Gather") if unsqueeze else None
    vector = pick.inputs[0] if pick and pick.inputs[1] is body.inputs[0] else None
    return vector if vector is not None and vector.graph is not body else None
