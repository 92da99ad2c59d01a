"""Makes the formulas of symbolic shape inference safe to take ranges from."""

from __future__ import annotations

import re
from collections.abc import Collection

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, constant, op_of, operands
from trt_ep.spec.formulas import variables
from trt_ep.spec.partitioning import Dim

_ANONYMOUS = re.compile(r"\b_d\d+\b")  # How onnx-shape-inference names a size that it has no formula for.
_LONGEST_FORMULA = 1000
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
        """A size, or a formula that the model's input dimensions decide, or else None."""
        size = size.value if isinstance(size, ir.SymbolicDim) else size
        if not isinstance(size, str):
            return size if isinstance(size, int) else None
        if re.fullmatch(r"-?\d+", size):
            return int(size)
        formula = _ANONYMOUS.sub(lambda name: self._bounds.get(name[0], name[0]), size)
        return (
            formula
            if len(formula) <= _LONGEST_FORMULA and all(map(self._symbols.__contains__, variables(formula)))
            else None
        )

    def visit(self, node: ir.Node) -> None:
        """Bounds the new sizes in a node's outputs. Call it before `dim` is asked about them."""
        shapes = [
            [] if value is None or value.shape is None else list(map(self.dim, value.shape)) for value in node.inputs
        ]
        for position, value in enumerate(node.outputs):
            for axis, size in enumerate(value.shape or ()):
                name = size.value if isinstance(size, ir.SymbolicDim) else None
                is_new = name and _ANONYMOUS.fullmatch(name) and name not in self._bounds
                if name and is_new:
                    factors = _most(node, shapes, position, axis)
                    is_known = factors and None not in factors
                    self._bounds[name] = f"UpTo({'*'.join(f'({each})' for each in factors)})" if is_known else name
        result = node.outputs[0].shape if op_of(node) in _BROADCASTING else None
        for back in range(1 + 2 * (op_of(node) == "MatMul"), len(result or ()) + 1):
            assert result is not None
            kept = self.dim(result[-back])
            for other in (
                shape[-back] for shape in shapes[: 1 if op_of(node) == "Expand" else None] if len(shape) >= back
            ):
                if isinstance(kept, str) and isinstance(other, str) and other != kept:
                    self.broadcasts[kept, other] = None


def _most(node: ir.Node, shapes: list[list[Dim]], output: int, axis: int) -> list[Dim]:
    """Factors whose product bounds a size, or none."""
    op, along = op_of(node), attribute(node, "axis")
    if op == "NonMaxSuppression" and len(shapes[1]) == 3:
        batch, classes, boxes = shapes[1]
        limit = constant(operands(node, 3)[2])
        most = None if limit is None or limit.size != 1 else max(int(limit.item()), 0)
        return [batch, classes, boxes if most is None else most if boxes is None else f"Min({boxes}, {most})"]
    if op == "NonZero" or (op in ("Unique", "Compress") and along is None):
        return shapes[0]
    if op in ("Unique", "Compress") and shapes[0]:
        return [shapes[0][along]]
    return shapes[0][axis : axis + 1] if op in ("Slice", "TopK", "Split") else []
