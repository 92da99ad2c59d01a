"""Turns a model's attention mask into one that a fused kernel can take, with the same result.

The kernel adds a float16 mask, and a block of keys that are all at -inf can give NaN. Softmax ignores a constant
that is added to a whole row, so each row is shifted until its largest entry is 0, and is then clipped.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.heads import shared
from trt_ep.graph.nodes import attribute, constant, made_by, scalar
from trt_ep.graph.rewrite import OPSET, Writer

LOWEST = float(np.finfo(np.float32).min)
SWAMPING = -(2.0**27)
"""A score that is added to this bias, or to a lower one, is lost in float32's rounding."""

_HIDDEN = -49152.0
_ELEMENTWISE = ("Cast", "Identity", "Not", "And", "Or", "Equal", "Where", "Add", "Sub", "Mul")
_DEEPEST_EXPRESSION = 12


class Mask(NamedTuple):
    """A mask for the fused kernel. The two flags have one entry for each row of scores, or broadcast to that."""

    added: ir.Value | None = None
    is_flat: ir.Value | None = None
    """Marks the rows whose scores the bias swamps, so that their best keys all get the same weight."""
    is_empty: ir.Value | None = None
    """Marks the rows in which the model hides every key outright."""


def never_empty(op: Writer, visible: ir.Value, dtype: ir.DataType) -> Mask:
    """Returns the mask for a bool tensor in which every query sees some key."""
    return Mask(op.Where(visible, op.constant(0, dtype), _HIDDEN))


def from_visible(op: Writer, visible: ir.Value, hidden: float, dtype: ir.DataType) -> Mask:
    """Returns the mask for a bias that is 0 where `visible` holds, and the negative number `hidden` elsewhere."""
    is_blind = op.Less(op.ReduceMax(op.Cast(visible, to=ir.DataType.FLOAT16), [-1]), 0.5)
    zero = op.constant(0, dtype)
    if hidden == -math.inf:
        return Mask(op.Where(visible, zero, _HIDDEN), is_empty=is_blind)
    if hidden <= SWAMPING:
        return Mask(op.Where(visible, zero, _HIDDEN), is_flat=is_blind)
    return Mask(op.Where(op.Or(visible, is_blind), zero, max(hidden, _HIDDEN)))


def from_bias(op: Writer, bias: ir.Value, dtype: ir.DataType, empty_from: float = -math.inf) -> Mask:
    """Returns the mask for any bias. A row counts as empty if none of its entries is above `empty_from`."""
    known = constant(bias)
    if known is not None and np.abs(known.astype(np.float32)).max(initial=0) < 1024:
        return Mask(op.cast(bias, dtype) if known.any() else None)
    if choice := as_choice(op, bias):
        visible, hidden = choice
        return from_visible(op, visible, -math.inf if hidden <= empty_from else hidden, dtype)
    wide = op.cast(bias, ir.DataType.FLOAT)
    best = op.ReduceMax(wide, [-1])
    added = op.Clip(op.Sub(wide, op.Max(best, LOWEST)), _HIDDEN, 0)
    return Mask(op.cast(added, dtype), op.LessOrEqual(best, SWAMPING), op.LessOrEqual(best, empty_from))


def as_choice(op: Writer, bias: ir.Value) -> tuple[ir.Value, float] | None:
    """For a bias that is either 0 or one negative number, returns where it is 0, and that number."""
    choice = made_by(bias, "Where")
    if choice is None or choice.inputs[0] is None:
        return None
    if_true, if_false = map(scalar, choice.inputs[1:])
    if if_true == 0 and if_false is not None and if_false < 0:
        return choice.inputs[0], if_false
    if if_false == 0 and if_true is not None and if_true < 0:
        return op.Not(choice.inputs[0]), if_true
    return None


def unexpanded(op: Writer, node: ir.Node, mask: ir.Value, depth: int = 0) -> ir.Value:
    """Returns a tensor that broadcasts to the same mask, but lacks the axes along which the exporter repeats it.

    A padding mask then has one row for all queries, where the exporter's has as many elements as a head's scores.
    """
    return shared(op, node, ("unexpanded", mask), lambda: [_unexpanded(op, node, mask, depth)])[0]


def _unexpanded(op: Writer, node: ir.Node, mask: ir.Value, depth: int) -> ir.Value:
    if _is_always_true(mask):
        return op.constant(True)
    source = made_by(mask, "Expand", *_ELEMENTWISE)
    if source is None or depth > _DEEPEST_EXPRESSION:
        return mask
    given = source.inputs[:1] if source.op_type == "Expand" else source.inputs
    operands = [unexpanded(op, node, value, depth + 1) for value in given if value is not None]
    is_idle_cast = source.op_type == "Cast" and operands[0].dtype == mask.dtype
    if source.op_type in ("Expand", "Identity") or is_idle_cast:
        return operands[0]
    if source.op_type in ("And", "Where") and _is_always_true(operands[0]):
        return operands[1]
    if source.op_type == "And" and _is_always_true(operands[1]):
        return operands[0]
    if operands == list(source.inputs):
        return mask
    return op.node(source.op_type, operands, dict(source.attributes), version=source.version or OPSET).outputs[0]


def _is_always_true(value: ir.Value) -> bool:
    """Transformers starts a bidirectional mask from `arange(length) >= 0`."""
    if value.dtype != ir.DataType.BOOL:
        return False
    if (known := constant(value)) is not None:
        return bool(known.all())
    if fill := made_by(value, "ConstantOfShape"):
        return bool(attribute(fill, "value").numpy().all())
    comparison = made_by(value, "GreaterOrEqual")
    return comparison is not None and scalar(comparison.inputs[1]) == 0 and _counts_up(comparison.inputs[0])


def _counts_up(value: ir.Value | None) -> bool:
    """Whether the value is a range from 0 upward, in any layout."""
    while step := made_by(value, "Unsqueeze", "Reshape", "Expand", "Identity", "Add"):
        if step.op_type == "Add" and scalar(step.inputs[1]) != 0:
            return False
        value = step.inputs[0]
    steps = made_by(value, "Range")
    return steps is not None and scalar(steps.inputs[0]) == 0 and scalar(steps.inputs[2]) == 1
