"""A nearest-neighbour Resize with `tf_half_pixel_for_nn`, as a Gather along each axis that may change.

The positions are computed in float32, step by step as ONNX Runtime computes them, since that rounding decides a tie.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.nodes import attribute, constant, operands, required
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer
from trt_ep.graph.types import static_sizes

_FLOAT = ir.DataType.FLOAT
_INT64 = ir.DataType.INT64
# ONNX Runtime takes a position this near to halfway between two elements for a tie.
_TIE = 1e-6

rules = Rules()


class _Change(NamedTuple):
    """What happens to one axis. The lengths and the scale are scalars."""

    axis: int
    old: ir.Value
    new: ir.Value
    scale: ir.Value


@rules.on("Resize")
def _tensorflow_nearest(op: Writer, node: ir.Node) -> Results:
    if attribute(node, "coordinate_transformation_mode") != "tf_half_pixel_for_nn":
        return None
    is_stretched = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    if attribute(node, "mode", "nearest") != "nearest" or not is_stretched:
        raise Unsupported("TensorRT has tf_half_pixel_for_nn only as TensorFlow does; export with half_pixel")
    (result,) = required(node, 1)
    changes = _changes(op, node, result)
    if not changes:
        return result
    # ONNX Runtime copies a tensor whose shape stays the same, and an axis whose scale is 1.
    keeps_shape = functools.reduce(op.And, [op.Equal(each.old, each.new) for each in changes])
    for axis, old, new, scale in changes:
        steps = op.Range(np.int64(0), new, 1)
        exact = op.Div(op.Add(op.Cast(steps, to=_FLOAT), 0.5), scale)
        nearest = op.Min(_rounded(op, exact, attribute(node, "nearest_mode", "round_prefer_floor")), op.Sub(old, 1))
        positions = op.Where(op.Or(keeps_shape, op.Equal(scale, 1)), steps, nearest)
        result = op.Gather(result, positions, axis=axis)
    return result


def _changes(op: Writer, node: ir.Node, x: ir.Value) -> list[_Change]:
    """Returns one entry for each axis that is not known to stay as it is."""
    lengths = static_sizes(x)
    scales, sizes = operands(node, 4)[2:]
    factors = constant(scales)
    targets = constant(sizes)
    has_sizes = sizes is not None and sizes.shape != (0,)
    if lengths is None or (factors is None and not has_sizes):
        raise Unsupported("its scales or the rank of its input are known only at run time; export with half_pixel")
    changes = []
    for at, axis in enumerate(attribute(node, "axes", range(len(lengths)))):
        old = op.Gather(op.Shape(x), axis) if lengths[axis] is None else op.constant(lengths[axis], _INT64)
        if has_sizes and (targets is None or targets[at] != lengths[axis]):
            new = op.Gather(sizes, at)
            changes.append(_Change(axis, old, new, op.Div(op.Cast(new, to=_FLOAT), op.Cast(old, to=_FLOAT))))
        elif not has_sizes and factors is not None and factors[at] != 1:
            scale = op.constant(factors[at], _FLOAT)
            new = op.Cast(op.Floor(op.Mul(op.Cast(old, to=_FLOAT), scale)), to=_INT64)
            changes.append(_Change(axis, old, new, scale))
    return changes


def _rounded(op: Writer, exact: ir.Value, mode: str) -> ir.Value:
    below = op.Floor(exact)
    past_halfway = op.Sub(op.Sub(exact, below), 0.5)
    if mode == "floor":
        return op.Cast(below, to=_INT64)
    if mode == "ceil":
        return op.Cast(op.Ceil(exact), to=_INT64)
    if mode not in ("round_prefer_floor", "round_prefer_ceil"):
        raise Unsupported(f"its nearest_mode, {mode}, is unknown")
    goes_up = op.Greater(past_halfway, _TIE if mode == "round_prefer_floor" else -_TIE)
    return op.Add(op.Cast(below, to=_INT64), op.Cast(goes_up, to=_INT64))
