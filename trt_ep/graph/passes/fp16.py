"""Converts to float16 the nodes whose context has `wants_fp16`, where that is safe. Boundaries stay float32.

ONNX Runtime's converter is not used. It casts down and up again between two float32 nodes, which loses the range
that they were kept for, and it needs all weights inside the protobuf message.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.nodes import add_constant, bodies, made_by, op_of, prune, scalar

_SINGLE = ir.DataType.FLOAT
_HALF = ir.DataType.FLOAT16
_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_LARGEST_EXACT_INTEGER = 2048
_LARGEST_FLOAT8 = 448
_LEAST_TABLE_SIZE = 1024  # A smaller table saves too little memory to be worth converting.

# These operators gain enough from float16 to be worth casting their operands.
_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention"}
# TensorRT moves a DequantizeLinear past these operators, towards the one that it is fused with.
_MOVING = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather"),
    *("Expand", "Tile", "Pad", "Identity", "MaxPool", "DepthToSpace", "SpaceToDepth"),
}
# These operators are safe in float16, and are converted when every computed operand already is. Any other sums,
# squares or exponentiates, or may hold coordinates, and so stays float32 along with all that joins its result.
_FOLLOWING = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Where", "Clip", "BatchNormalization"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("AveragePool", "GlobalMaxPool", "GlobalAveragePool", "GatherElements", "Shape", *_MOVING),
}
_TAKING_EPSILON = {"Add", "Max", "Clip"}
_NORMALIZATIONS = {"LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization"}

_Halves = MutableMapping[ir.Value, ir.Value]
"""The float16 copy of each float32 value that has one."""


def to_fp16(model: ir.Model) -> None:
    """Converts the marked nodes, and sets `is_converted` on each that it changes."""
    if any(NodeContext(node).wants_fp16 for node in model.graph):
        _Converter(model).convert(model.graph, {})
        prune(model.graph)


class _Converter:
    """Visits the nodes in order, and decides for each from what it has recorded of the node's operands."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        # These are the float32 copies of results that were computed in float16.
        self._from_half: set[ir.Value] = set()
        # These are computed in float32, but are small by construction, so what reads them may be in float16.
        self._normalized: set[ir.Value] = set()
        # These are sines, cosines and roots of sizes. They may join a float16 operand, but start no float16 region.
        self._factors: set[ir.Value] = set()
        # These are beyond float16's range, as attention masks are, or come from such values by simple arithmetic.
        self._out_of_range = {value for value in model.graph.initializers.values() if _exceeds_half(value.const_value)}
        self._dequantized = _dequantized_activations(model.graph)

    def convert(self, graph: ir.Graph, halves: _Halves) -> None:
        """Converts the nodes of a graph and of its bodies. `halves` has the copies that these nodes can read."""
        for node in list(graph):
            for body in bodies(node):
                self.convert(body, ChainMap({}, halves))
            floats = [value for value in node.inputs if value is not None and value.dtype == _SINGLE]
            tensors = [each.value for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]
            is_marked = bool(floats and NodeContext(node).wants_fp16)
            if is_marked and NodeContext(node).is_fused:
                # One of these nodes in float32 would keep TensorRT from fusing the attention that they belong to.
                self._convert_node(graph, node, halves)
            elif not self._out_of_range.isdisjoint(floats) or any(map(_exceeds_half, tensors)):
                if tensors or self._stays_out_of_range(node, floats):
                    self._out_of_range.update(node.outputs)
            elif is_marked and self._is_safe(node, floats):
                self._convert_node(graph, node, halves)
            elif _normalizes(node):
                self._normalized.add(node.outputs[0])
            elif self._gives_factor(node, floats):
                self._factors.update(node.outputs)

    def _stays_out_of_range(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        """Returns whether the result of a node that reads a value beyond float16's range may be beyond it too."""
        if op_of(node) not in _FOLLOWING or _clips_into_range(node):
            return False
        # An epsilon that keeps a divisor from zero needs float32 itself, but leaves the divisor as large as it was.
        others = [value for value in floats if not _is_epsilon(value)]
        only_adds_epsilon = op_of(node) in _TAKING_EPSILON and self._out_of_range.isdisjoint(others)
        return not only_adds_epsilon

    def _gives_factor(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        """Returns whether the node computes a sine, a cosine or the root of a size, or only passes one on."""
        if op_of(node) in ("Sin", "Cos") or _is_root_of_size(node):
            return True
        computed = [value for value in floats if value.const_value is None]
        return op_of(node) in (*_MOVING, "Cast", "Mul") and bool(computed) and self._factors.issuperset(computed)

    def _is_safe(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        """Returns whether a node whose operands are within range should be converted."""
        operator = op_of(node)
        if not self._dequantized.isdisjoint((*floats, *node.outputs)) and not _is_mixed_product(node):
            return False
        if node.outputs[0].dtype != _SINGLE and operator != "Shape":
            return False
        if operator == "DequantizeLinear":
            return self._is_read_in_half(node)
        if operator in _HEAVY:
            return True
        if any(_holds_large_integers(value.const_value) for value in floats):
            return False
        table = floats[0].const_value
        if operator == "Gather" and table is not None and table.size >= _LEAST_TABLE_SIZE:
            return True
        if operator == "Cast":  # Exporters cast float32 to float32 around a normalization.
            return self._is_small(floats[0])
        if operator == "Mul" and (floats[0] is floats[-1] or _is_only_summed(node.outputs[0])):
            return False  # A square or a dot product leaves float16's range long before its operands do.
        features = [value for value in floats if value.const_value is None and value not in self._factors]
        return operator in _FOLLOWING and bool(features) and all(map(self._is_small, features))

    def _is_small(self, value: ir.Value) -> bool:
        return value in self._from_half or value in self._normalized

    def _is_read_in_half(self, weight: ir.Node) -> bool:
        """Returns whether only float16 products and lookups read a weight, perhaps after arithmetic with constants."""
        readers = [reader for value in weight.outputs for reader in value.consumers()]
        for reader in readers:
            if not NodeContext(reader).wants_fp16 or not self._dequantized.isdisjoint(reader.inputs):
                return False
            if op_of(reader) in (*_HEAVY, "Gather"):
                continue
            if not (_has_one_computed_operand(reader) and self._is_read_in_half(reader)):
                return False
        return bool(readers)

    def _convert_node(self, graph: ir.Graph, node: ir.Node, halves: _Halves) -> None:
        """Gives the node float16 operands, and casts its results back to float32 for their readers."""
        NodeContext(node).is_converted = True
        if op_of(node) == "DequantizeLinear":
            node.attributes.pop("output_dtype", None)
        if op_of(node) == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", _HALF)
        for position, value in enumerate(node.inputs):
            if value is not None and value.dtype == _SINGLE:
                if value not in halves:
                    halves[value] = self._half_copy(graph, node, value)
                node.replace_input_with(position, halves[value])
        for value in node.outputs:
            if value.name and value.dtype == _SINGLE:
                single = _narrow_result(graph, node, value)
                halves[single] = value
                self._from_half.add(single)

    def _half_copy(self, graph: ir.Graph, reader: ir.Node, value: ir.Value) -> ir.Value:
        """Returns a float16 copy of the value: a new constant, or a Cast just before the reader."""
        if value.const_value is not None:
            return add_constant(self._model, _in_half(value.const_value))
        cast = _cast(value, _HALF, reader)
        graph.insert_before(reader, cast)
        return cast.outputs[0]


def _narrow_result(graph: ir.Graph, node: ir.Node, result: ir.Value) -> ir.Value:
    """Makes a node's result float16, and returns the float32 copy that its readers get in its place."""
    cast = _cast(None, _SINGLE, node)
    graph.insert_after(node, cast)
    single = cast.outputs[0]
    single.shape = result.shape
    result.type = ir.TensorType(_HALF)
    result.replace_all_uses_with(single, replace_graph_outputs=True)
    cast.replace_input_with(0, result)
    return single


def _dequantized_activations(graph: ir.Graph) -> set[ir.Value | None]:
    """Returns the dequantized values that must reach their readers with no Cast, or TensorRT loses its int8 kernels."""
    found: set[ir.Value | None] = set()
    for node in graph.all_nodes():
        is_activation = op_of(node) == "DequantizeLinear" and not _is_weight_in_range(node)
        passes_one_on = op_of(node) in _MOVING and not found.isdisjoint(node.inputs)
        if is_activation or passes_one_on:
            found.update(node.outputs)
    return found


def _is_mixed_product(node: ir.Node) -> bool:
    """Returns whether the node multiplies two activations of which only one is dequantized, and so cannot be int8."""
    if op_of(node) != "MatMul":
        return False
    dequantized = 0
    for value in node.inputs:
        while step := made_by(value, *_MOVING):
            value = step.inputs[0]
        if dequantize := made_by(value, "DequantizeLinear"):
            dequantized += 1
            value = dequantize.inputs[0]
        if value is None or value.const_value is not None:
            return False
    return dequantized == 1


def _normalizes(node: ir.Node) -> bool:
    """Returns whether the node is a normalization, or the division by a root mean square that ends one."""
    if op_of(node) not in ("Div", "Mul"):
        return op_of(node) in _NORMALIZATIONS
    divisor = node.inputs[1]
    if op_of(node) == "Mul":
        inverse = made_by(divisor, "Reciprocal", "Div")
        if inverse is None:
            return False
        divisor = inverse.inputs[-1]
    root = made_by(divisor, "Sqrt")
    if root is None:
        return False
    variance = root.inputs[0]
    with_epsilon = made_by(variance, "Add")
    if with_epsilon is not None:
        variance = with_epsilon.inputs[0]
    return made_by(variance, "ReduceMean") is not None


def _is_root_of_size(node: ir.Node) -> bool:
    """Returns whether the node takes the square root of one axis's size, as a traced attention does for its scale."""
    if op_of(node) != "Sqrt":
        return False
    value = node.inputs[0]
    while step := made_by(value, "Cast", "Gather", "Slice", "Squeeze", "Unsqueeze", "Mul"):
        if step.op_type == "Mul" and not 1 <= (scalar(step.inputs[1]) or 0) <= _LARGEST_EXACT_INTEGER:
            return False
        value = step.inputs[0]
    return made_by(value, "Shape") is not None


def _in_half(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Returns a float16 copy that is computed only when a build reads it."""
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float16)), _HALF, ir.Shape(tensor.shape.numpy()))


def _is_weight_in_range(dequantize: ir.Node) -> bool:
    """Returns whether a DequantizeLinear reads constants, and float16 holds both its scales and its results."""
    data, scale = (value.const_value if value else None for value in dequantize.inputs[:2])
    if data is None or scale is None:
        return False
    scales = np.abs(scale.numpy().astype(np.float32))
    if data.dtype != ir.DataType.INT4 and not scales.astype(np.float16).all():  # Only int4 may have a scale of 0.
        return False
    largest_code = _LARGEST_FLOAT8 if data.dtype.is_floating_point() else 1 << (data.dtype.bitwidth - 1)
    return bool(_SMALLEST <= scales.max(initial=0) <= _LARGEST / largest_code)


def _has_one_computed_operand(node: ir.Node) -> bool:
    """Returns whether the node is safe in float16, and all but one of its operands are constants."""
    computed = [value for value in node.inputs if value is not None and value.const_value is None]
    return op_of(node) in _FOLLOWING and len(computed) == 1


def _cast(source: ir.Value | None, to: ir.DataType, beside: ir.Node) -> ir.Node:
    """Returns a Cast that has the opset and the marks of the node `beside` it."""
    node = ir.node("Cast", [source], {"to": to}, version=beside.version)
    NodeContext(node).inherit(beside)
    node.outputs[0].type = ir.TensorType(to)
    if source is not None:
        node.outputs[0].shape = source.shape
    return node


def _clips_into_range(node: ir.Node) -> bool:
    bounds = [value.const_value for value in node.inputs[1:] if value is not None and value.const_value is not None]
    return op_of(node) == "Clip" and len(bounds) == 2 and not any(map(_exceeds_half, bounds))


def _is_epsilon(value: ir.Value) -> bool:
    return 0 < (scalar(value) or 0) < _SMALLEST


def _is_only_summed(value: ir.Value) -> bool:
    return bool(value.uses()) and all(node.op_type in ("ReduceSum", "ReduceMean") for node in value.consumers())


def _largest_magnitude(tensor: ir.TensorProtocol) -> float:
    values = tensor.numpy()
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def _exceeds_half(tensor: ir.TensorProtocol | None) -> bool:
    """Returns whether a float32 tensor's largest entry is too large for float16, or too small."""
    if tensor is None or tensor.dtype != _SINGLE:
        return False
    largest = _largest_magnitude(tensor)
    return largest > _LARGEST or 0 < largest < _SMALLEST


def _holds_large_integers(tensor: ir.TensorProtocol | None) -> bool:
    """Returns whether a constant holds only whole numbers, such as positions, and float16 would round some."""
    if tensor is None or _largest_magnitude(tensor) <= _LARGEST_EXACT_INTEGER:
        return False
    values = tensor.numpy()
    return bool((values == np.round(values)).all() and (values != values.astype(np.float16)).any())
