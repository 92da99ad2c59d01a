"""Turns a model's attention mask into one that a fused kernel can take, with the same result.

ONNX's Attention adds a float16 mask, and a block of keys that are all at -inf can give NaN. Softmax ignores a constant
that is added to a whole row, so each row is shifted until its largest entry is 0, and is then clipped. A bias for which
that could change the result stays in float32.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.attention import biases
from trt_ep.graph.lowerings.heads import shared
from trt_ep.graph.nodes import attribute, constant, made_by, scalar
from trt_ep.graph.rewrite import OPSET, Writer

LOWEST = float(np.finfo(np.float32).min)

_HIDDEN = -49152.0
_ELEMENTWISE = ("Cast", "Identity", "Not", "And", "Or", "Equal", "Where", "Add", "Sub", "Mul")
_DEEPEST_EXPRESSION = 12


class Mask(NamedTuple):
    """A mask for the fused kernel. The two flags have one entry for each row of scores, or broadcast to that."""

    added: ir.Value | None = None
    """The mask for ONNX's Attention, in the type of the queries."""
    is_flat: ir.Value | None = None
    """Marks the rows whose scores the bias swamps, so that their best keys all get the same weight."""
    is_empty: ir.Value | None = None
    """Marks the rows in which the model hides every key outright."""
    unshifted: ir.Value | None = None
    """A float32 bias that must be added to float32 scores. It takes the place of `added`."""


class Choice(NamedTuple):
    """A bias that is 0 where `visible` holds, and the negative number `hidden` elsewhere."""

    visible: ir.Value
    hidden: float


def never_empty(op: Writer, visible: ir.Value, dtype: ir.DataType) -> Mask:
    """Returns the mask for a bool tensor in which every query sees some key."""
    return Mask(op.Where(visible, op.constant(0, dtype), _HIDDEN))


def from_bias(op: Writer, bias: ir.Value, dtype: ir.DataType, empty_from: float = -math.inf) -> Mask:
    """Returns the mask for any bias. A row counts as empty if none of its entries is above `empty_from`."""
    known = constant(bias)
    if known is not None and not known.any():
        return Mask()
    if known is not None and biases.is_small_table(bias):
        return Mask(op.cast(bias, dtype))

    can_shift = biases.can_shift(bias)
    choice = as_choice(op, bias)
    if can_shift and choice is not None:
        hidden = -math.inf if choice.hidden <= empty_from else choice.hidden
        return _from_choice(op, Choice(choice.visible, hidden), dtype)

    wide = op.cast(bias, ir.DataType.FLOAT)
    best = op.ReduceMax(wide, [-1])
    is_empty = op.LessOrEqual(best, empty_from)
    if not can_shift:
        return Mask(is_empty=is_empty, unshifted=wide)
    shifted = op.Clip(op.Sub(wide, op.Max(best, LOWEST)), _HIDDEN, 0)
    is_flat = op.LessOrEqual(best, -biases.SWAMPING) if biases.may_swamp(bias) else None
    return Mask(op.cast(shifted, dtype), is_flat, is_empty)


def as_choice(op: Writer, bias: ir.Value) -> Choice | None:
    """Returns the bias as a choice between 0 and one negative number, or None if it is not written as one."""
    where = made_by(bias, "Where")
    if where is None or where.inputs[0] is None:
        return None
    if_true, if_false = map(scalar, where.inputs[1:])
    if if_true == 0 and if_false is not None and if_false < 0:
        return Choice(where.inputs[0], if_false)
    if if_false == 0 and if_true is not None and if_true < 0:
        return Choice(op.Not(where.inputs[0]), if_true)
    return None


def unexpanded(op: Writer, node: ir.Node, mask: ir.Value, depth: int = 0) -> ir.Value:
    """Returns a tensor that broadcasts to the same mask, but lacks the axes along which the exporter repeats it.

    A padding mask then has one row for all queries, where the exporter's has as many elements as a head's scores.
    """
    return shared(op, node, ("unexpanded", mask), lambda: [_unexpanded(op, node, mask, depth)])[0]


def _from_choice(op: Writer, choice: Choice, dtype: ir.DataType) -> Mask:
    sees_no_key = op.Less(op.ReduceMax(op.Cast(choice.visible, to=ir.DataType.FLOAT16), [-1]), 0.5)
    zero = op.constant(0, dtype)
    if choice.hidden == -math.inf:
        return Mask(op.Where(choice.visible, zero, _HIDDEN), is_empty=sees_no_key)
    if choice.hidden <= -biases.SWAMPING:
        return Mask(op.Where(choice.visible, zero, _HIDDEN), is_flat=sees_no_key)
    return Mask(op.Where(op.Or(choice.visible, sees_no_key), zero, max(choice.hidden, _HIDDEN)))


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
    """Returns whether every entry is true. Transformers starts a bidirectional mask from `arange(length) >= 0`."""
    if value.dtype != ir.DataType.BOOL:
        return False
    known = constant(value)
    if known is not None:
        return bool(known.all())
    fill = made_by(value, "ConstantOfShape")
    if fill is not None:
        return bool(attribute(fill, "value").numpy().all())
    comparison = made_by(value, "GreaterOrEqual")
    return comparison is not None and scalar(comparison.inputs[1]) == 0 and _counts_up(comparison.inputs[0])


def _counts_up(value: ir.Value | None) -> bool:
    """Returns whether the value is a range from 0 upward, in any layout."""
    while step := made_by(value, "Unsqueeze", "Reshape", "Expand", "Identity", "Add"):
        if step.op_type == "Add" and scalar(step.inputs[1]) != 0:
            return False
        value = step.inputs[0]
    steps = made_by(value, "Range")
    return steps is not None and scalar(steps.inputs[0]) == 0 and scalar(steps.inputs[2]) == 1
