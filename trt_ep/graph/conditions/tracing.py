"""Expresses the sizes and the integer values inside a graph through its inputs, wherever that can be done exactly."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, constant, made_by, op_of, operands, scalar
from trt_ep.spec.conditions import Reading, Sum

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_REARRANGING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_LONGEST_PATH = 32


class Extremes(NamedTuple):
    """The least and the greatest element of an integer tensor."""

    least: Sum
    greatest: Sum


class Tracer:
    """Traces values of one model. Each method returns None for what it cannot trace, and never guesses."""

    def __init__(self, model: ir.Model) -> None:
        self._positions = {value: at for at, value in enumerate(model.graph.inputs)}
        # Inference takes a broadcast's size from one operand, which may be the one of size 1.
        doubtful = {kept for kept, _ in model.meta.get("broadcasts", ())}
        self._axes: dict[object, Reading] = {}
        for value, at in self._positions.items():
            for axis, size in enumerate(value.shape or ()):
                name = getattr(size, "value", None)
                if name and name.isidentifier() and name not in doubtful:
                    self._axes.setdefault(name, Reading("size", at, axis))

    def size(self, value: ir.Value | None, axis: int) -> Sum | None:
        """Returns the size of one axis."""
        if value is None or value.shape is None or not -len(value.shape) <= axis < len(value.shape):
            return None
        size = value.shape[axis]
        if isinstance(size, int) and size >= 0:
            return Sum(size)
        if value in self._positions:
            return _read(Reading("size", self._positions[value], axis % len(value.shape)))
        reading = self._axes.get(getattr(size, "value", None))
        return _read(reading) if reading else None

    def extremes(self, value: ir.Value | None, steps_left: int = _LONGEST_PATH) -> Extremes | None:
        """Returns the range of an integer tensor's elements. Both ends occur in it, unless it is empty."""
        if value is None or value.dtype not in _INDEX_TYPES or not steps_left:
            return None
        if (known := constant(value)) is not None:
            return Extremes(Sum(int(known.min())), Sum(int(known.max()))) if known.size else None
        if value in self._positions:
            at = self._positions[value]
            return Extremes(_read(Reading("least", at)), _read(Reading("greatest", at)))
        if (size := self._measured_size(value)) is not None:
            return Extremes(size, size)

        node = value.producer()
        if node is None or not node.inputs:
            return None
        if op_of(node) == "ReduceSum":
            return self._row_sums(node)
        if op_of(node) not in ("Cast", "Expand", "Add", "Sub", "Range", *_REARRANGING):
            return None
        first = self.extremes(node.inputs[0], steps_left - 1)
        if op_of(node) not in ("Add", "Sub", "Range") or first is None:
            return first
        second = self.extremes(node.inputs[1], steps_left - 1)
        return second and _combined(node, first, second)

    def _measured_size(self, value: ir.Value) -> Sum | None:
        """Returns the size that a value holds, if it is one element of a Shape."""
        pick = made_by(value, "Gather")
        shape = made_by(pick.inputs[0] if pick else value, "Shape")
        measured = shape.inputs[0] if shape else None
        if shape is None or measured is None or measured.shape is None:
            return None
        axes = list(range(len(measured.shape)))[attribute(shape, "start", 0) : attribute(shape, "end")]
        if pick:
            position = scalar(pick.inputs[1])
            axes = [] if position is None else axes[int(position) :][:1]
        return self.size(measured, axes[0]) if len(axes) == 1 else None

    def _row_sums(self, node: ir.Node) -> Extremes | None:
        """A decoder counts its tokens by summing each row of its mask."""
        source, axes = operands(node, 2)
        while cast := made_by(source, "Cast"):
            source = cast.inputs[0]
        if source is None or source not in self._positions or source.dtype not in _INDEX_TYPES:
            return None
        if scalar(axes) not in (-1, len(source.shape or ()) - 1):
            return None
        at = self._positions[source]
        return Extremes(_read(Reading("least_row_sum", at)), _read(Reading("greatest_row_sum", at)))


def _read(reading: Reading) -> Sum:
    return Sum(0, ((1, reading),))


def _combined(node: ir.Node, first: Extremes, second: Extremes) -> Extremes | None:
    if node.op_type == "Range":
        return Extremes(first.least, second.greatest - 1) if scalar(node.inputs[2]) == 1 else None
    if node.op_type == "Sub":
        second = Extremes(second.greatest * -1, second.least * -1)
    # The extremes of two tensors need not meet in one element, unless one of them holds a single number.
    if first.least != first.greatest and second.least != second.greatest:
        return None
    return Extremes(first.least + second.least, first.greatest + second.greatest)
