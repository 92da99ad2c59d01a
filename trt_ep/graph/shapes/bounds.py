"""Turns the sizes that symbolic shape inference finds into formulas from which ranges can be computed."""

from __future__ import annotations

import re
from collections.abc import Collection

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, constant, op_of, operands
from trt_ep.spec.formulas import variables
from trt_ep.spec.partitioning import Dim

_ANONYMOUS = re.compile(r"\b_d\d+\b")  # onnx-shape-inference gives such a name to a size that has no formula.
_MAX_FORMULA_LENGTH = 1000
_BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where", "PRelu", "MatMul"),
    *("And", "Or", "Xor", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Expand"),
}


class Formulas:
    """Visits nodes in order, and bounds each size that the data decides by what its operator allows."""

    def __init__(self, symbols: Collection[str]) -> None:
        self.broadcasts: dict[tuple[str, str], None] = {}
        self._symbols = symbols
        self._bounds: dict[str, str] = {}

    def dim(self, size: object) -> Dim:
        """Returns a size as a number, or as a formula over the model's input dimensions, or else None."""
        if isinstance(size, ir.SymbolicDim):
            size = size.value
        if isinstance(size, int):
            return size
        if not isinstance(size, str):
            return None
        if re.fullmatch(r"-?\d+", size):
            return int(size)
        formula = _ANONYMOUS.sub(lambda name: self._bounds.get(name[0], name[0]), size)
        if len(formula) > _MAX_FORMULA_LENGTH or any(name not in self._symbols for name in variables(formula)):
            return None
        return formula

    def visit(self, node: ir.Node) -> None:
        """Bounds the new sizes in a node's outputs, and notes its broadcasts. Call it before `dim` on those sizes."""
        input_shapes = [self._dims(value) for value in node.inputs]
        for value in node.outputs:
            for axis, size in enumerate(value.shape or ()):
                name = size.value if isinstance(size, ir.SymbolicDim) else None
                if name and _ANONYMOUS.fullmatch(name) and name not in self._bounds:
                    self._bounds[name] = _up_to(_bounding_factors(node, input_shapes, axis)) or name
        if op_of(node) in _BROADCASTING:
            self._note_broadcasts(node, input_shapes)

    def _dims(self, value: ir.Value | None) -> list[Dim]:
        if value is None or value.shape is None:
            return []
        return list(map(self.dim, value.shape))

    def _note_broadcasts(self, node: ir.Node, input_shapes: list[list[Dim]]) -> None:
        """Notes each axis where inference kept one operand's formula, although another operand has a different one."""
        result = self._dims(node.outputs[0])
        if op_of(node) == "Expand":
            input_shapes = input_shapes[:1]
        first = 3 if op_of(node) == "MatMul" else 1  # A product's last two axes are not broadcast.
        for from_end in range(first, len(result) + 1):
            kept = result[-from_end]
            for other in (shape[-from_end] for shape in input_shapes if len(shape) >= from_end):
                if isinstance(kept, str) and isinstance(other, str) and other != kept:
                    self.broadcasts[kept, other] = None


def _up_to(factors: list[Dim]) -> str | None:
    """Returns the formula for a size from 0 to the product of the factors, or None if any is unknown."""
    if not factors or None in factors:
        return None
    product = "*".join(f"({factor})" for factor in factors)
    return f"UpTo({product})"


def _bounding_factors(node: ir.Node, input_shapes: list[list[Dim]], axis: int) -> list[Dim]:
    """Returns factors whose product bounds one axis of the node's result. The list is empty if no bound is known."""
    op = op_of(node)
    along = attribute(node, "axis")
    if op == "NonMaxSuppression" and len(input_shapes[1]) == 3:
        batch, classes, boxes = input_shapes[1]
        return [batch, classes, _boxes_per_class(node, boxes)]
    if op == "NonZero" or (op in ("Unique", "Compress") and along is None):
        return input_shapes[0]
    if op in ("Unique", "Compress") and input_shapes[0]:
        return [input_shapes[0][along]]
    if op in ("Slice", "TopK", "Split"):
        return input_shapes[0][axis : axis + 1]
    return []


def _boxes_per_class(suppression: ir.Node, boxes: Dim) -> Dim:
    limit = constant(operands(suppression, 3)[2])
    if limit is None or limit.size != 1:
        return boxes
    most = max(int(limit.item()), 0)
    return most if boxes is None else f"Min({boxes}, {most})"
