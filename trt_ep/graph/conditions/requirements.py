"""The terms in which an operator states its conditions. One that cannot be traced to the inputs is left out."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trt_ep.graph.conditions.tracing import Extremes, Tracer
from trt_ep.spec.conditions import Condition, Sum

AtMost = tuple[Sum | None, Sum | None]
"""The claim that the first number is at most the second. None stands for a number that could not be traced."""


class Requirements:
    """Collects the conditions of one model. Each `why` says what the present node needs."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.trace = Tracer(model)
        self.node_label = ""
        self.when_skipped: Sequence[AtMost] = ()  # If any of these holds, a run does not reach the present node.
        self._conditions: dict[tuple[Sum, ...], list[Condition]] = {}

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """The conditions so far. Layers repeat each other's, and only the first of those is kept."""
        return tuple(condition for group in self._conditions.values() for condition in group)

    def any_of(self, why: str, *alternatives: AtMost) -> None:
        """Requires that at least one of the claims holds. Put the usual one first, since it gets the shortcut."""
        margins = []
        for low, high in (*alternatives, *self.when_skipped):
            if low is None or high is None or (high - low).is_never_negative:
                return
            margins.append(high - low)
        # A condition that no input affects is a fault of the model, which TensorRT or the fallback reports.
        if not any(margin.depends_on_inputs for margin in margins):
            return
        exact = tuple(margin for margin in margins if margin.terms)  # The others are negative constants.
        if exact not in self._conditions:
            requirement = f"{self.node_label} needs {why}"
            self._conditions[exact] = [Condition(exact, requirement, each) for each in self._shortcuts(exact[0])]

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

    def within(
        self, indices: Extremes | None, count: Sum | None, may_be_negative: bool, unless: Sequence[AtMost] = ()
    ) -> None:
        """Requires that each index picks one of `count` entries, unless one of the given claims holds."""
        if indices is None or count is None:
            return
        lowest = count * -1 if may_be_negative else Sum(0)
        why = "indices within its table"
        if not count.terms:
            why = f"indices from {lowest.constant} to {count.constant - 1}"
        self.any_of(why, (indices.greatest + 1, count), *unless)
        self.any_of(why, (lowest, indices.least), *unless)

    def _shortcuts(self, margin: Sum) -> Sequence[Sum | None]:
        """Returns the shortcut of each condition that a margin needs, and so nothing if the margin always holds.

        A margin holds if all its lower bounds do, so each bound that may fail needs a condition of its own.
        """
        bounds = self.trace.lower_bounds(margin)
        if bounds is None or bounds == [margin]:
            return [None]
        doubtful = [bound for bound in bounds if not bound.is_never_negative]
        return doubtful if all(bound.terms for bound in doubtful) else [None]
