"""Translates the nodes that compute an index into steps that a run can repeat on the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trt_ep.graph.conditions.sizes import InputSizes
from trt_ep.graph.nodes import attribute, op_of, operands
from trt_ep.graph.types import static_sizes
from trt_ep.spec import dtypes
from trt_ep.spec.conditions import HostStep, HostSteps, Reading, Sum
from trt_ep.spec.dtypes import Array

MAX_DEPTH = 32
"""The most nodes that may lie in a row between an input and an index."""
_MAX_STEPS = 128
_MAX_CONSTANT_ELEMENTS = 1 << 16  # Constants are stored with the conditions.
_OLDEST_OPSET = 7  # Before it, broadcasting followed other rules.

_Type = ir.DataType
INDEX_TYPES = (_Type.INT32, _Type.INT64)
_INTEGERS = (*INDEX_TYPES, _Type.INT8, _Type.UINT8, _Type.INT16, _Type.UINT16)
_ALL_TYPES = (*_INTEGERS, _Type.BOOL, _Type.FLOAT, _Type.FLOAT16)
# These are the operators whose inputs carry over unchanged, each with the result types in which NumPy gives exactly
# ONNX Runtime's answer.
_RESULT_TYPES = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Neg", "Abs"), (*_INTEGERS, _Type.FLOAT)),
    **dict.fromkeys(("Floor", "Ceil", "Round"), (_Type.FLOAT,)),
    **dict.fromkeys(("Div", "Mod", "Range", "CumSum"), INDEX_TYPES),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or"), (_Type.BOOL,)),
    **dict.fromkeys(("Where", "Concat", "Gather", "Expand", "Tile", "Reshape", "Flatten", "Transpose"), _ALL_TYPES),
}
# These are the attributes that become a step's numbers, with their defaults.
_ATTRIBUTES = {
    "Concat": {"axis": 0},
    "CumSum": {"exclusive": 0, "reverse": 0},
    "Flatten": {"axis": 1},
    "Gather": {"axis": 0},
    "ReduceSum": {"keepdims": 1},
    "Reshape": {"allowzero": 0},
    "Shape": {"start": 0, "end": 2**31},
}


class _Untranslatable(Exception):
    """The host cannot compute this value exactly and cheaply."""


def host_steps(value: ir.Value, sizes: InputSizes, column: int | None = None) -> HostSteps | None:
    """Returns the steps that compute a value, or one column of its last axis, from the model's inputs.

    Returns None if there are no such steps. Booleans come out as integers.
    """
    translator = _Translator(sizes)
    try:
        result = translator.translate(value)
        if column is not None:
            translator.add("Gather", [result, translator.constant(np.array(column))], [-1])
        elif value.dtype == _Type.BOOL:
            translator.add("Cast", [result], [_Type.INT64])
        elif result != len(translator.steps) - 1:
            raise _Untranslatable
    except (_Untranslatable, TypeError, ValueError):  # A malformed attribute raises the last two.
        return None
    return tuple(translator.steps)


def product_steps(factors: Sequence[Sum], divisor: int, sizes: InputSizes) -> HostSteps:
    """Returns the steps that multiply sizes, each a constant or an input's, and divide the product."""
    translator = _Translator(sizes)
    product = translator.size(Sum(1))
    for factor in factors:
        product = translator.add("Mul", [product, translator.size(factor)])
    translator.add("Div", [product, translator.size(Sum(divisor))])
    return tuple(translator.steps)


class _Translator:
    """Collects steps. Each method returns the position of the step that gives its result."""

    def __init__(self, sizes: InputSizes) -> None:
        self.steps: list[HostStep] = []
        self._sizes = sizes
        self._translated: dict[ir.Value, int] = {}
        self._depth = 0

    def translate(self, value: ir.Value | None) -> int:
        if value is None or value.dtype not in _ALL_TYPES or self._depth > MAX_DEPTH:
            raise _Untranslatable
        if value not in self._translated:
            self._depth += 1
            self._translated[value] = self._translate_anew(value)
            self._depth -= 1
        return self._translated[value]

    def add(self, op: str, inputs: list[int], numbers: list[int] | None = None, data: bytes = b"") -> int:
        if len(self.steps) >= _MAX_STEPS:
            raise _Untranslatable
        self.steps.append(HostStep(op, tuple(inputs), tuple(map(int, numbers or ())), data))
        return len(self.steps) - 1

    def constant(self, array: Array) -> int:
        element = dtypes.BY_NUMPY.get(array.dtype.name)
        if element is None or element.onnx not in _ALL_TYPES:
            raise _Untranslatable
        return self.add("Constant", [], [element.onnx, *array.shape], array.tobytes())

    def size(self, size: Sum) -> int:
        if not size.terms:
            return self.constant(np.array(size.constant, np.int64))
        _, reading = size.terms[0]
        assert isinstance(reading, Reading)
        return self.add("InputSize", [], [reading.input, reading.axis])

    def _translate_anew(self, value: ir.Value) -> int:
        if value.const_value is not None:
            if value.const_value.size > _MAX_CONSTANT_ELEMENTS:
                raise _Untranslatable
            return self.constant(value.const_value.numpy())
        if value in self._sizes.input_positions:
            return self.add("Input", [], [self._sizes.input_positions[value]])
        node = value.producer()
        if node is None or (node.version or 0) < _OLDEST_OPSET:
            raise _Untranslatable
        sizes = self._sizes.held_by(value)
        if sizes is not None and value.shape is not None and len(value.shape) <= 1:
            scalars = [self.size(size) for size in sizes]
            return self.add("Stack", scalars) if len(value.shape) else scalars[0]
        return self._node(node, value)

    def _node(self, node: ir.Node, result: ir.Value) -> int:
        op = op_of(node)
        numbers = [attribute(node, name, default) for name, default in _ATTRIBUTES.get(op, {}).items()]
        if op == "Transpose":
            numbers = attribute(node, "perm", [])
        if result.dtype in _RESULT_TYPES.get(op, ()) and not attribute(node, "fmod"):
            return self.add(op, [self.translate(value) for value in node.inputs], numbers)

        is_index = result.dtype in INDEX_TYPES
        first = self.translate(operands(node, 1)[0])
        if op == "Identity":
            return first
        if op == "Shape":
            return self.add(op, [first], numbers)
        if op == "Cast" and _is_exact_cast(node):
            return self.add(op, [first], [attribute(node, "to")])
        if op in ("Squeeze", "Unsqueeze"):
            return self.add(op, [first, *self._optional(node, 1, "axes")])
        if op == "ReduceSum" and is_index and not attribute(node, "noop_with_empty_axes"):
            return self.add(op, [first, *self._optional(node, 1, "axes")], numbers)
        if op == "Split":
            numbers = [attribute(node, "axis", 0), node.outputs.index(result), len(node.outputs)]
            return self.add(op, [first, *self._optional(node, 1, "split")], numbers)
        if op == "Slice":
            return self._slice(node, first)
        if op == "ConstantOfShape" and "value" in node.attributes:
            return self.add("Expand", [self.constant(attribute(node, "value").numpy().reshape(())), first])
        if op in ("Min", "Max") and is_index:
            return self._pairwise(first, [(op, value) for value in node.inputs[1:]])
        if op == "Clip" and is_index:
            _, low, high = operands(node, 3)
            return self._pairwise(first, [("Max", low), ("Min", high)])
        raise _Untranslatable

    def _optional(self, node: ir.Node, position: int, name: str) -> list[int]:
        """Returns the step of an operand that older opsets have as an attribute, or nothing if it is left out."""
        if name in node.attributes:
            return [self.constant(np.array(attribute(node, name), np.int64))]
        value = operands(node, position + 1)[position]
        return [] if value is None else [self.translate(value)]

    def _slice(self, node: ir.Node, data: int) -> int:
        bounds = self._optional(node, 1, "starts") + self._optional(node, 2, "ends")
        axes = self._optional(node, 3, "axes") or [self.constant(np.arange(_sliced_axis_count(node)))]
        strides = self._optional(node, 4, "steps") or [self.constant(np.ones(_sliced_axis_count(node), np.int64))]
        return self.add("Slice", [data, *bounds, *axes, *strides])

    def _pairwise(self, result: int, operations: list[tuple[str, ir.Value | None]]) -> int:
        for op, operand in operations:
            if operand is not None:
                result = self.add(op, [result, self.translate(operand)])
        return result


def _sliced_axis_count(node: ir.Node) -> int:
    if "starts" in node.attributes:
        return len(attribute(node, "starts"))
    for value in node.inputs[1:]:
        sizes = None if value is None else static_sizes(value)
        if sizes and sizes[0] is not None:
            return sizes[0]
    raise _Untranslatable


def _is_exact_cast(node: ir.Node) -> bool:
    """Whether NumPy casts as ONNX Runtime does. They differ on narrow integers from floats, and may round float16."""
    source = node.inputs[0]
    target = node.outputs[0].dtype
    if source is not None and source.dtype in (_Type.FLOAT, _Type.FLOAT16):
        return target in (*INDEX_TYPES, _Type.BOOL, _Type.FLOAT)
    return target != _Type.FLOAT16
