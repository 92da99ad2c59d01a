"""Computes in float32 the float64 arithmetic inside a model, for a user who has asked for fp16.

Diffusion transformers make their rotary tables in float64. Float32 keeps far more of those than fp16 then does.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import ModelContext, NodeContext
from trt_ep.graph.nodes import add_constant, all_nodes, bodies, made_by, op_of, prune, scalar

_DOUBLE = ir.DataType.DOUBLE
_SINGLE = ir.DataType.FLOAT
_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST = float(np.finfo(np.float32).smallest_normal)
_NOTE = 'computed in float32, not float64, since precision="fp16" was asked for'
# The last bit of an operand can change these results by a whole step.
_EXACT = ("Floor", "Ceil", "Round", "Mod", "Equal", "NonZero", "Unique", "BitCast")


def to_float32(model: ir.Model) -> None:
    """Converts each connected set of float64 nodes, if all of it can be. Any other set goes to the fallback."""
    context = ModelContext(model)
    if not context.asks_for_fp16:
        return
    regions = [region for region in _regions(model.graph) if all(map(_may_convert, region))]
    singles: dict[ir.Value, ir.Value] = {}
    for node in (node for region in regions for node in region):
        _convert(model, node, singles)
        context.add_note(_NOTE, node)
    if regions:
        prune(model.graph)


def _doubles(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *node.outputs) if value is not None and value.dtype == _DOUBLE]


def _regions(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    """Yields each set of nodes that computed float64 values join."""
    seen: set[ir.Node] = set()
    for first in all_nodes(graph):
        if first in seen or not _doubles(first):
            continue
        seen.add(first)
        region = [first]
        for node in region:
            computed = [value for value in _doubles(node) if value.const_value is None]
            for neighbour in (each for value in computed for each in (value.producer(), *value.consumers())):
                if neighbour is not None and neighbour not in seen:
                    seen.add(neighbour)
                    region.append(neighbour)
        yield region


def _may_convert(node: ir.Node) -> bool:
    if node.domain or any(bodies(node)) or op_of(node) in _EXACT or NodeContext(node).wants_fp32:
        return False
    if any(value.name and not isinstance(value.type, ir.TensorType) for value in node.outputs):
        return False
    if op_of(node) == "Range" and not all(map(_is_whole, node.inputs)):  # Its length might change.
        return False
    result_type = node.outputs[0].dtype
    if op_of(node) in ("Cast", "CastLike") and result_type is not None and not result_type.is_floating_point():
        return False
    if any(value.is_graph_input() or value.is_graph_output() for value in _doubles(node)):
        return False
    tensors = [value.const_value for value in _doubles(node) if value.const_value is not None]
    tensors += [each.value for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]
    return all(map(_is_in_range, tensors))


def _is_whole(value: ir.Value | None) -> bool:
    """Returns whether a scalar is a whole number, as a constant or by a cast from an integer."""
    cast = made_by(value, "Cast", "CastLike")
    source_type = cast.inputs[0].dtype if cast and cast.inputs[0] else None
    number = scalar(value)
    return (number is not None and number.is_integer()) or (source_type is not None and source_type.is_integer())


def _is_in_range(tensor: ir.TensorProtocol) -> bool:
    """Returns whether float32 turns none of the entries into zero or infinity."""
    sizes = np.abs(tensor.numpy())
    sizes = sizes[np.isfinite(sizes) & (sizes != 0)]
    return bool(((sizes >= _SMALLEST) & (sizes <= _LARGEST)).all())


def _convert(model: ir.Model, node: ir.Node, singles: dict[ir.Value, ir.Value]) -> None:
    """Retypes one node. `singles` has the float32 copy of each constant so far."""
    context = NodeContext(node)
    context.wants_fp16 = False
    context.is_converted = True
    for position, value in enumerate(node.inputs):
        if value is not None and value.dtype == _DOUBLE and value.const_value is not None:
            if value not in singles:
                singles[value] = add_constant(model, _in_single(value.const_value))
            node.replace_input_with(position, singles[value])
    for name, each in list(node.attributes.items()):
        if name in ("to", "dtype", "stash_type") and each.value == _DOUBLE:
            node.attributes[name] = ir.AttrInt64(name, _SINGLE)
        elif each.type == ir.AttributeType.TENSOR and each.value.dtype == _DOUBLE:
            node.attributes[name] = ir.AttrTensor(name, _in_single(each.value))
    for value in node.outputs:
        if value.dtype == _DOUBLE:
            value.type = ir.TensorType(_SINGLE)


def _in_single(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32))
