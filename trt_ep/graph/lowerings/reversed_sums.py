"""`x.flip(axis).cumsum(axis).flip(axis)` is one CumSum in reverse, as in the masks of speech encoders.

TensorRT's compiler fails on the flips when their axis has a size such as `length // 10 - 1`.
"""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, made_by, operands, scalar
from trt_ep.graph.rewrite import OPSET, Results, Rules, Writer

_BEFORE_ANY_START = -(2**31) + 1

rules = Rules()


@rules.on("Slice")
def _flipped_sum(op: Writer, node: ir.Node) -> Results:
    running_sum = made_by(node.inputs[0], "CumSum")
    flip = made_by(running_sum.inputs[0], "Slice") if running_sum else None
    if running_sum is None or flip is None or (x := flip.inputs[0]) is None or not x.shape:
        return None
    axes = [_flipped_axis(node), _flipped_axis(flip), scalar(running_sum.inputs[1])]
    if None in axes or len({axis % len(x.shape) for axis in axes if axis is not None}) > 1:
        return None
    settings = {"exclusive": attribute(running_sum, "exclusive"), "reverse": 1 - attribute(running_sum, "reverse", 0)}
    return op.node("CumSum", [x, running_sum.inputs[1]], settings, version=running_sum.version or OPSET).outputs


def _flipped_axis(node: ir.Node) -> float | None:
    """Returns the one axis that a Slice reverses whole, or None if it does anything else."""
    start, end, axis, step = map(scalar, operands(node, 5)[1:])
    return axis if start == -1 and step == -1 and end is not None and end <= _BEFORE_ANY_START else None
