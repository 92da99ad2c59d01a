"""Converts to float16 the nodes that ask for it in `meta["half"]`, where that is safe. Boundaries stay float32.

ONNX Runtime's converter casts down and up again between two float32 nodes, which loses the range
that they were kept for, and it needs all weights inside the protobuf message.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping

import numpy as np
import onnx_ir as ir

from trt_ep.graph.nodes import add_constant, bodies, made_by, op_of, prune

_SINGLE, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# Worth a cast to reach.
_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention"}
# TensorRT moves a DequantizeLinear past these, towards the operator that it is fused with.
_MOVING = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather"),
    *("Expand", "Tile", "Pad", "Identity", "MaxPool", "DepthToSpace", "SpaceToDepth"),
}
# Safe in float16, and done so when every computed operand already is. Everything else sums, squares or
# exponentiates, or may hold coordinates, and stays float32 along with all that joins its result.
_FOLLOWING = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Where", "Clip", "BatchNormalization"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Shape", *_MOVING),
}
_NORMALIZATIONS = {"LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization"}
_LARGEST, _SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)


def to_fp16(model: ir.Model) -> None:
    """Converts the marked nodes, and sets `meta["converted"]` on each that it changes."""
    if any(node.meta.get("half") for node in model.graph):
        _Converter(model).convert(model.graph, {})
        prune(model.graph)


class _Converter:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._born_half: set[ir.Value] = set()  # The float32 copies of results that were computed in float16.
        # These are computed in float32, but are small by construction, so what reads them may be in float16.
        self._normalized: set[ir.Value] = set()
        self._waves: set[ir.Value] = set()  # Sines and cosines, which join a float16 operand but start nothing.
        # Attention masks and the like, and what is computed from them until a sensitive operator tames it.
        self._extreme = {value for value in model.graph.initializers.values() if _out_of_range(value.const_value)}
        # Dequantized activations. A Cast between one and its reader would keep TensorRT from its int8 kernels.
        self._paired: set[ir.Value | None] = set()
        for node in model.graph.all_nodes():
            if op_of(node) == "DequantizeLinear":
                if not _is_weight_in_range(node):
                    self._paired.update(node.outputs)
            elif op_of(node) in _MOVING and not self._paired.isdisjoint(node.inputs):
                self._paired.update(node.outputs)

    def convert(self, graph: ir.Graph, halves: MutableMapping[ir.Value, ir.Value]) -> None:
        """`halves` has the float16 twins that this graph's nodes can read."""
        for node in list(graph):
            for body in bodies(node):
                self.convert(body, ChainMap({}, halves))
            floats = [value for value in node.inputs if value is not None and value.dtype == _SINGLE]
            filled = [each.value for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]
            if floats and node.meta.get("half") and node.meta.get("is_fused"):
                self._convert_node(graph, node, halves)  # One float32 node would keep TensorRT from fusing the rest.
            elif not self._extreme.isdisjoint(floats) or any(map(_out_of_range, filled)):
                if (op_of(node) in _FOLLOWING and not _clips_into_range(node)) or filled:
                    self._extreme.update(node.outputs)
            elif floats and node.meta.get("half") and self._is_safe(node, floats):
                self._convert_node(graph, node, halves)
            elif _normalizes(node):
                self._normalized.add(node.outputs[0])
            elif op_of(node) in ("Sin", "Cos") or self._only_passes_waves(node, floats):
                self._waves.update(node.outputs)

    def _only_passes_waves(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        computed = [value for value in floats if value.const_value is None]
        return op_of(node) in (*_MOVING, "Cast", "Mul") and bool(computed) and self._waves.issuperset(computed)

    def _is_safe(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        op = op_of(node)
        if not self._paired.isdisjoint((*floats, *node.outputs)):
            return False
        if node.outputs[0].dtype != _SINGLE and op != "Shape":
            return False
        if op == "DequantizeLinear":
            return self._serves_half(node)
        if op in _HEAVY or (
            op == "Gather" and floats[0].const_value is not None and floats[0].const_value.size >= 1024
        ):
            return True
        if op == "Cast" and floats:  # Exporters cast float32 to float32 around a normalization.
            return floats[0] in self._born_half or floats[0] in self._normalized
        if op == "Mul" and (floats[0] is floats[-1] or _only_summed(node.outputs[0])):
            return False  # A square or a dot product, which leaves float16's range long before its operands do.
        features = [value for value in floats if value.const_value is None and value not in self._waves]
        are_small = all(value in self._born_half or value in self._normalized for value in features)
        return op in _FOLLOWING and bool(features) and are_small

    def _serves_half(self, weight: ir.Node) -> bool:
        """Whether only products and lookups in float16 read it, perhaps after more arithmetic with constants."""
        readers = [reader for value in weight.outputs for reader in value.consumers()]
        return bool(readers) and all(
            reader.meta.get("half")
            and self._paired.isdisjoint(reader.inputs)
            and (op_of(reader) in (*_HEAVY, "Gather") or (_is_on_weight(reader) and self._serves_half(reader)))
            for reader in readers
        )

    def _convert_node(self, graph: ir.Graph, node: ir.Node, halves: MutableMapping[ir.Value, ir.Value]) -> None:
        node.meta["converted"] = True
        if op_of(node) == "DequantizeLinear":
            node.attributes.pop("output_dtype", None)
        if op_of(node) == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", _HALF)
        for position, value in enumerate(node.inputs):
            if value is not None and value.dtype == _SINGLE:
                if value not in halves and (tensor := value.const_value) is not None:
                    halves[value] = add_constant(self._model, _in_half(tensor))
                elif value not in halves:
                    graph.insert_before(node, down := _cast(value, _HALF, node))
                    halves[value] = down.outputs[0]
                node.replace_input_with(position, halves[value])
        for value in (value for value in node.outputs if value.name and value.dtype == _SINGLE):
            graph.insert_after(node, up := _cast(None, _SINGLE, node))
            up.outputs[0].shape, value.type = value.shape, ir.TensorType(_HALF)
            value.replace_all_uses_with(up.outputs[0], replace_graph_outputs=True)
            up.replace_input_with(0, value)
            halves[up.outputs[0]] = value
            self._born_half.add(up.outputs[0])


def _normalizes(node: ir.Node) -> bool:
    """Whether it is a normalization, or the division by a root mean square that ends one which is written out."""
    if op_of(node) not in ("Div", "Mul"):
        return op_of(node) in _NORMALIZATIONS
    divisor = node.inputs[1]
    if op_of(node) == "Mul":
        inverse = made_by(divisor, "Reciprocal", "Div")
        divisor = inverse.inputs[-1] if inverse else None
    root = made_by(divisor, "Sqrt")
    variance = root.inputs[0] if root else None
    if with_epsilon := made_by(variance, "Add"):
        variance = with_epsilon.inputs[0]
    return made_by(variance, "ReduceMean") is not None


def _in_half(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float16)), _HALF, ir.Shape(tensor.shape.numpy()))


def _is_weight_in_range(dequantize: ir.Node) -> bool:
    """Whether it reads constants, and float16 holds both its scales and what it gives."""
    data, scale = (value.const_value if value else None for value in dequantize.inputs[:2])
    if data is None or scale is None:
        return False
    sizes = np.abs(scale.numpy().astype(np.float32))
    most = 448 if data.dtype.is_floating_point() else 1 << (data.dtype.bitwidth - 1)  # 448 is float8's largest.
    is_valid = data.dtype == ir.DataType.INT4 or sizes.astype(np.float16).all()  # Only int4 may have a scale of 0.
    return bool(is_valid and _SMALLEST <= sizes.max(initial=0) <= _LARGEST / most)


def _is_on_weight(node: ir.Node) -> bool:
    computed = [value for value in node.inputs if value is not None and value.const_value is None]
    return op_of(node) in _FOLLOWING and len(computed) == 1


def _cast(source: ir.Value | None, to: ir.DataType, beside: ir.Node) -> ir.Node:
    node = ir.node("Cast", [source], {"to": to}, version=beside.version)
    node.meta.update(beside.meta)
    node.outputs[0].type, node.outputs[0].shape = ir.TensorType(to), source.shape if source else None
    return node


def _clips_into_range(node: ir.Node) -> bool:
    bounds = [value.const_value for value in node.inputs[1:] if value is not None and value.const_value is not None]
    return op_of(node) == "Clip" and len(bounds) == 2 and not any(map(_out_of_range, bounds))


def _only_summed(value: ir.Value) -> bool:
    return bool(value.uses()) and all(node.op_type in ("ReduceSum", "ReduceMean") for node in value.consumers())


def _out_of_range(tensor: ir.TensorProtocol | None) -> bool:
    if tensor is None or tensor.dtype != _SINGLE:
        return False
    values = tensor.numpy()
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    return largest > _LARGEST or 0 < largest < _SMALLEST
