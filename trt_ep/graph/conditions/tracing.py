"""Expresses the sizes and the integer values inside a graph through its inputs, wherever that can be done exactly."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.conditions.estimates import REARRANGING, Estimate, Estimator
from trt_ep.graph.conditions.sizes import InputSizes
from trt_ep.graph.conditions.steps import INDEX_TYPES, host_steps, product_steps
from trt_ep.graph.nodes import attribute, constant, made_by, operands
from trt_ep.spec.conditions import Computed, HostSteps, Reading, Sum


class Extremes(NamedTuple):
    """The least and the greatest element of an integer tensor."""

    least: Sum
    greatest: Sum


class Tracer:
    """Traces the values of one model. Each method returns None for what it cannot trace, and never guesses."""

    def __init__(self, model: ir.Model) -> None:
        self._sizes = InputSizes(model)
        self._estimator = Estimator(self._sizes)
        self._estimates: dict[HostSteps, Estimate | None] = {}

    def size(self, value: ir.Value | None, axis: int) -> Sum | None:
        """Returns the size of one axis."""
        return self._sizes.of_axis(value, axis)

    def table_size(self, table: ir.Value | None, axis: int) -> Sum | None:
        """Returns the size of an axis that is indexed, which may also join or flatten other axes."""
        size = self.size(table, axis)
        node = made_by(table, "Concat", "Flatten", "Reshape")
        if size is not None or node is None or table is None or not table.shape:
            return size
        rank = len(table.shape)
        if node.op_type != "Concat":
            return self._flattened_size(node, axis % rank)
        if attribute(node, "axis") % rank != axis % rank:
            return None
        parts = [self.size(part, axis) for part in node.inputs]
        return None if None in parts else sum(filter(None, parts), Sum(0))

    def extremes(self, value: ir.Value | None) -> Extremes | None:
        """Returns the exact range of a tensor of integers or booleans. In a run where it is empty, it has none."""
        value = _source_of_elements(value)
        if value is None or value.dtype not in (*INDEX_TYPES, ir.DataType.BOOL):
            return None
        contents = constant(value)
        if contents is not None:
            return Extremes(Sum(int(contents.min())), Sum(int(contents.max()))) if contents.size else None
        position = self._sizes.input_positions.get(value)
        if position is not None and value.dtype in INDEX_TYPES:
            return Extremes(Sum.of(Reading("least", position)), Sum.of(Reading("greatest", position)))
        sizes = self._sizes.held_by(value)
        if sizes is not None and len(sizes) == 1:
            return Extremes(sizes[0], sizes[0])
        return self._computed(value, column=None)

    def column_extremes(self, tuples: ir.Value, column: int, width: int) -> Extremes | None:
        """Returns the exact range of one column of a tensor whose last axis has `width` entries."""
        if width == 1:
            return self.extremes(tuples)
        joined = made_by(tuples, "Concat")
        is_last_axis = joined is not None and attribute(joined, "axis") in (-1, len(tuples.shape or ()) - 1)
        if joined and is_last_axis and all(self.size(part, -1) == Sum(1) for part in joined.inputs):
            return self.extremes(joined.inputs[column]) if column < len(joined.inputs) else None
        contents = constant(tuples)
        if contents is not None and contents.size and tuples.dtype in INDEX_TYPES:
            return Extremes(Sum(int(contents[..., column].min())), Sum(int(contents[..., column].max())))
        return self._computed(tuples, column)

    def lower_bounds(self, total: Sum) -> list[Sum] | None:
        """Returns sums that need no host steps, the least of which is at most `total`."""
        bounds = [Sum(total.constant)]
        for factor, quantity in total.terms:
            replacements: tuple[Sum, ...] = (Sum.of(quantity),)
            if isinstance(quantity, Computed):
                estimate = self._estimates[quantity.steps]
                if estimate is None:
                    return None
                replacements = estimate.lower if factor > 0 else estimate.upper
            bounds = [bound + replacement * factor for bound in bounds for replacement in replacements]
        return bounds

    def _flattened_size(self, node: ir.Node, axis: int) -> Sum | None:
        """Returns the size of an axis of a Flatten's result, or of the -1 among a Reshape's fixed sizes."""
        source, target = operands(node, 2)
        if source is None or source.shape is None:
            return None
        factors = [self.size(source, each) for each in range(len(source.shape))]
        divisor = 1
        if node.op_type == "Flatten":
            cut = attribute(node, "axis", 1)
            factors = factors[cut:] if axis else factors[:cut]
        else:
            sizes = constant(target)
            if sizes is None or sizes[axis] != -1 or not sizes.all():
                return None
            divisor = -math.prod(sizes.tolist())
        if None in factors:
            return None
        steps = product_steps(list(filter(None, factors)), divisor, self._sizes)
        self._estimates[steps] = None
        return Sum.of(Computed("least", steps))

    def _computed(self, value: ir.Value, column: int | None) -> Extremes | None:
        steps = host_steps(value, self._sizes, column)
        if steps is None:
            return None
        self._estimates[steps] = self._estimator.estimate(value)
        return Extremes(Sum.of(Computed("least", steps)), Sum.of(Computed("greatest", steps)))


def _source_of_elements(value: ir.Value | None) -> ir.Value | None:
    """Returns the earliest value that has the same elements, skipping reshapes and casts that lose nothing."""
    while value is not None and (node := made_by(value, "Cast", *REARRANGING)):
        source = node.inputs[0]
        if source is None:
            return None
        is_widened = source.dtype == ir.DataType.INT32 and value.dtype == ir.DataType.INT64
        if source.dtype != value.dtype and not is_widened:
            break
        value = source
    return value
