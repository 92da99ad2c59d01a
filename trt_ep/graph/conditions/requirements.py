"""The terms in which an operator states its conditions. One that cannot be traced to the inputs is left out."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.conditions.tracing import Tracer
from trt_ep.spec.conditions import Condition, Sum


class Requirements:
    """Collects the conditions of one model. Each `why` says what the present node needs."""

    def __init__(self, model: ir.Model) -> None:
        self.trace = Tracer(model)
        self.node_label = ""
        self.conditions: dict[tuple[Sum, ...], Condition] = {}  # Layers repeat each other's, and the first is kept.

    def any_of(self, why: str, *alternatives: tuple[Sum | None, Sum | None]) -> None:
        """Requires of at least one pair that its first number is at most its second."""
        margins = [high - low for low, high in alternatives if low is not None and high is not None]
        if len(margins) < len(alternatives) or any(not each.terms and each.constant >= 0 for each in margins):
            return
        # With nothing left to read it always fails, and TensorRT or the fallback says so.
        if open_ones := tuple(each for each in margins if each.terms):
            self.conditions.setdefault(open_ones, Condition(open_ones, f"{self.node_label} needs {why}"))

    def at_most(self, low: Sum | None, high: Sum | None, why: str) -> None:
        """Requires that one number does not pass another."""
        self.any_of(why, (low, high))

    def equal(self, first: Sum | None, second: Sum | None, why: str) -> None:
        """Requires that two numbers are the same."""
        self.at_most(first, second, why)
        self.at_most(second, first, why)

    def same_size(self, first: ir.Value | None, axis: int, second: ir.Value | None, other_axis: int, why: str) -> None:
        """Requires that two axes are equally long, where the lowered graph would broadcast one of them."""
        self.equal(self.trace.size(first, axis), self.trace.size(second, other_axis), why)

    def within(self, indices: ir.Value | None, count: Sum | None, may_be_negative: bool) -> None:
        """Requires that each index picks one of `count` entries."""
        found = self.trace.extremes(indices)
        if found is None or count is None:
            return
        why = "indices within its table"
        if not count.terms:
            why = f"indices from {-count.constant if may_be_negative else 0} to {count.constant - 1}"
        # A range whose end lies before its start is empty, and so picks nothing.
        reads_values = any(reading.kind != "size" for _, reading in found.greatest.terms)
        unless_empty = [] if reads_values else [(found.greatest + 1, found.least)]
        self.any_of(why, (found.greatest + 1, count), *unless_empty)
        self.any_of(why, (count * -1 if may_be_negative else Sum(0), found.least), *unless_empty)
