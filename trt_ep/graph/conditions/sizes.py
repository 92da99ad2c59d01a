"""Expresses the sizes inside a graph through the sizes of its inputs, where shape inference is sure of them."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.context import ModelContext
from trt_ep.graph.nodes import attribute, made_by, op_of, reads, scalar
from trt_ep.graph.types import static_sizes
from trt_ep.spec.conditions import Reading, Sum


class InputSizes:
    """The sizes in one model. Each is a constant or the size of one input's axis, or else None."""

    def __init__(self, model: ir.Model) -> None:
        self.input_positions = {value: position for position, value in enumerate(model.graph.inputs)}
        self._maybe_smaller = _values_after_clamped_slices(model.graph)
        # Symbolic inference takes a broadcast's size from one operand, which may turn out to have size 1.
        doubtful = {kept for kept, _ in ModelContext(model).broadcasts}
        self._by_name: dict[str, Sum] = {}
        for value, position in self.input_positions.items():
            for axis, size in enumerate(value.shape or ()):
                name = size.value if isinstance(size, ir.SymbolicDim) else None
                if name and name.isidentifier() and name not in doubtful:
                    self._by_name.setdefault(name, Sum.of(Reading("size", position, axis)))

    def of_axis(self, value: ir.Value | None, axis: int) -> Sum | None:
        """Returns the size of one axis."""
        if value is None or value.shape is None or not -len(value.shape) <= axis < len(value.shape):
            return None
        size = value.shape[axis]
        if isinstance(size, int) and size >= 0:
            return None if value in self._maybe_smaller else Sum(size)
        if value in self.input_positions:
            return Sum.of(Reading("size", self.input_positions[value], axis % len(value.shape)))
        return self._by_name.get(size.value or "") if isinstance(size, ir.SymbolicDim) else None

    def held_by(self, value: ir.Value) -> list[Sum] | None:
        """Returns the elements of a value that is a Shape, one entry that a Gather picks from one, or a Size."""
        if count := made_by(value, "Size"):
            vector = count.inputs[0]
            length = self.of_axis(vector, 0) if vector is not None and len(vector.shape or ()) == 1 else None
            return None if length is None else [length]
        pick = made_by(value, "Gather")
        shape = made_by(pick.inputs[0] if pick else value, "Shape")
        measured = shape.inputs[0] if shape else None
        if shape is None or measured is None or measured.shape is None:
            return None
        axes = list(range(len(measured.shape)))[attribute(shape, "start", 0) : attribute(shape, "end")]
        if pick:
            position = scalar(pick.inputs[1])
            if position is None or not -len(axes) <= position < len(axes):
                return None
            axes = [axes[int(position)]]
        sizes = [self.of_axis(measured, axis) for axis in axes]
        return None if None in sizes else [size for size in sizes if size is not None]


def _values_after_clamped_slices(graph: ir.Graph) -> set[ir.Value]:
    """Returns the values whose fixed sizes may be too large.

    Symbolic inference gives `x[:512]` a size of 512 on a free axis, although the slice stops at the end of `x`.
    """
    found: set[ir.Value] = set()
    for node in graph.all_nodes():
        if _fixes_a_free_axis(node) or (found and not found.isdisjoint(reads(node))):
            found.update(node.outputs)
    return found


def _fixes_a_free_axis(node: ir.Node) -> bool:
    if op_of(node) != "Slice" or node.inputs[0] is None or not node.outputs:
        return False
    pairs = zip(static_sizes(node.inputs[0]) or (), static_sizes(node.outputs[0]) or (), strict=False)
    return any(before is None and after is not None for before, after in pairs)
