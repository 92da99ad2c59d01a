"""Gives each tensor a typical shape, so that arithmetic can be estimated before any run."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, constant, operands
from trt_ep.spec.findings import TYPICAL_SIZE
from trt_ep.spec.formulas import span_of
from trt_ep.spec.profiles import LARGEST_SIZE, Span

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_KEEPS_ELEMENTS = (*_RESHAPES, "Cast", "Identity")
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.floordiv}
_TARGET_OPERAND = {"Reshape": 1, "Expand": 1, "Resize": 3, "ConstantOfShape": 0}
_MALFORMED = (LookupError, TypeError, ValueError, ArithmeticError)
_MAX_RANK = 16  # Further axes are ignored, so that no product of sizes is too large for a float.


class TypicalShapes:
    """The shapes for inputs whose free dimensions are all TYPICAL_SIZE. Visit the nodes in run order.

    A size that inference has not found is guessed from the node's inputs. A fixed guess would make the convolutions
    after one unknown operator seem free, however large the image.
    """

    def __init__(self, doubled: frozenset[str] = frozenset()) -> None:
        """The symbols in `doubled` get twice the typical size."""
        self._doubled = doubled
        self.guessed: set[ir.Value] = set()
        self._shapes: dict[ir.Value | None, list[int]] = {None: [TYPICAL_SIZE]}
        self._elements: dict[ir.Value | None, list[int]] = {}  # These are of the vectors that hold sizes.

    def __call__(self, value: ir.Value | None) -> list[int]:
        """Returns the value's shape, with at least one axis."""
        if value is not None and value not in self._shapes:
            self._settle(value, _known_sizes(value, self._doubled), [TYPICAL_SIZE])
        return self._shapes[value]

    def visit(self, node: ir.Node) -> None:
        """Finds the shapes of the node's outputs."""
        for value in node.outputs:
            sizes = _known_sizes(value, self._doubled)
            guess = [TYPICAL_SIZE]
            if sizes is None or None in sizes:
                with suppress(*_MALFORMED):  # Such a node keeps the plain guess. ONNX Runtime is the one to report it.
                    guess = [min(max(int(size), 1), LARGEST_SIZE) for size in self._guess(node, sizes)]
            self._settle(value, sizes, guess)
            if value.dtype == ir.DataType.INT64:
                with suppress(*_MALFORMED):  # It raises for any vector that does not follow from shapes.
                    self._elements[value] = [min(each, LARGEST_SIZE) for each in self._follow(node)[:_MAX_RANK]]

    def pass_on(self, outer: ir.Value | None, inner: ir.Value) -> None:
        """Gives an input of a loop's body the shape of the value that it starts as, where it has none of its own."""
        self._settle(inner, _known_sizes(inner, self._doubled), self(outer))

    def _settle(self, value: ir.Value, sizes: Sequence[int | None] | None, guess: list[int]) -> None:
        if sizes is None or None in sizes:
            self.guessed.add(value)
        shape = guess[-_MAX_RANK:]
        if sizes is not None:
            aligned = ([TYPICAL_SIZE] * len(sizes) + guess)[len(guess) :]
            shape = [guessed if size is None else size for size, guessed in zip(sizes, aligned, strict=True)]
        self._shapes[value] = shape or [1]

    def _guess(self, node: ir.Node, sizes: Sequence[int | None] | None) -> Sequence[float]:
        op = node.op_type
        first, second = map(self, operands(node, 2))
        target = self._elements_of(operands(node, 4)[_TARGET_OPERAND[op]]) if op in _TARGET_OPERAND else None
        if target and op == "Reshape":
            sizes = [None if size < 0 else size or first[axis] for axis, size in enumerate(target)]
        elif target:
            return _broadcast([first, target]) if op == "Expand" else target
        if op in _RESHAPES and sizes:
            left = math.prod(first) / math.prod(size for size in sizes if size)
            return [size or round(left ** (1 / sizes.count(None))) for size in sizes]
        if op == "Transpose":
            return [first[axis] for axis in attribute(node, "perm", range(len(first))[::-1])]
        if op == "MatMul":
            return [*first[:-1], second[-1]]
        if op == "Gather":
            axis = attribute(node, "axis", 0) % len(first)
            return [*first[:axis], *second, *first[axis + 1 :]]
        if op == "Resize" and (scales := constant(operands(node, 3)[2])) is not None and scales.size:
            return [size * scale for size, scale in zip(first, scales.tolist(), strict=True)]
        if "Conv" in op or "strides" in node.attributes:
            return self._after_window(node, first, second)
        shape = _broadcast([self(value) for value in node.inputs if value is not None and not value.is_initializer()])
        if op == "Concat":
            axis = attribute(node, "axis")
            shape[axis] = sum(self(value)[axis] for value in node.inputs)
        return shape

    def _elements_of(self, value: ir.Value | None) -> list[int] | None:
        """Returns the elements of a short vector of integers, if it is a constant or follows from shapes."""
        tensor = value.const_value if value is not None else None
        if tensor is not None and tensor.dtype == ir.DataType.INT64 and tensor.size <= _MAX_RANK:
            return list(map(int, tensor.numpy().ravel()))
        return self._elements.get(value)

    def _follow(self, node: ir.Node) -> list[int]:
        """Computes the few operators with which exporters build a shape out of other shapes."""
        op = node.op_type
        if op == "Shape":
            return self(node.inputs[0])[attribute(node, "start") : attribute(node, "end")]
        vectors = [vector for vector in map(self._elements_of, node.inputs) if vector is not None]
        if op in _KEEPS_ELEMENTS and self._elements_of(node.inputs[0]):
            return vectors[0]
        if len(vectors) == len(node.inputs):
            if op == "Concat":
                return [element for vector in vectors for element in vector]
            if op == "Gather":
                return [vectors[0][index] for index in vectors[1]]
            if op == "Slice":
                return vectors[0][vectors[1][0] : vectors[2][0]]
            (left,), (right,) = vectors
            return [max(_ARITHMETIC[op](left, right), -LARGEST_SIZE)]
        raise LookupError(op)

    def _after_window(self, node: ir.Node, image: list[int], weight: list[int]) -> list[float]:
        """Guesses the result of a convolution or a pooling, as if it were padded."""
        strides = attribute(node, "strides", [1] * len(image[2:]))
        pairs = list(zip(image[2:], strides, strict=True))
        if node.op_type == "ConvTranspose":
            return [image[0], weight[1] * attribute(node, "group", 1), *(size * stride for size, stride in pairs)]
        channels = weight[0] if node.op_type == "Conv" else image[1]
        return [image[0], channels, *(size / stride for size, stride in pairs)]


def _broadcast(shapes: list[list[int]]) -> list[int]:
    """Returns the largest size on each axis, with the shapes aligned at their ends."""
    rank = max(map(len, shapes))
    return [max(shape[axis] for shape in shapes if -axis <= len(shape)) for axis in range(-rank, 0)]


def _known_sizes(value: ir.Value, doubled: frozenset[str]) -> list[int | None] | None:
    """Returns the sizes that inference has found, with None for the others, or None if the rank is unknown."""
    if value.shape is None:
        return None
    sizes = value.shape.dims[-_MAX_RANK:]
    return [
        min(abs(size), LARGEST_SIZE) if isinstance(size, int) else _evaluated(size.value, doubled) for size in sizes
    ]


@lru_cache(maxsize=1024)
def _evaluated(formula: str | None, doubled: frozenset[str]) -> int | None:
    spans = defaultdict(lambda: Span(*[TYPICAL_SIZE] * 3), dict.fromkeys(doubled, Span(*[2 * TYPICAL_SIZE] * 3)))
    span = span_of(formula or "", spans)
    return max(span.opt, 1) if span else None
