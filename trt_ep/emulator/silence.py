"""Makes a graph as silent as TensorRT is, where ONNX Runtime would raise for an index or honour a seed.

TensorRT gathers zeros for an index out of range, and ignores a write that a cache has no room for. What it does with
other bad indices is undefined, so here they are clamped.
"""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, op_of, operands
from trt_ep.graph.passes.opset import raise_opset
from trt_ep.graph.rewrite import Writer

_INT64 = ir.DataType.INT64
_OLDEST_OPSET = 11
_INDEX_OPERANDS = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"), 1),
    "TensorScatter": 2,
    "RotaryEmbedding": 3,
}


def make_silent(model: ir.Model) -> None:
    """Rewrites, in place, each node whose indices are known only in a run."""
    nodes = list(model.graph.all_nodes())
    if model.opset_imports.get("", 0) < _OLDEST_OPSET and any(op_of(node) in _INDEX_OPERANDS for node in nodes):
        for node in nodes:
            node.version = model.opset_imports.get(node.domain)
        raise_opset(model, always=True)
    for node in list(model.graph.all_nodes()):
        node.attributes.pop("seed", None)
        position = _INDEX_OPERANDS.get(op_of(node))
        if position is None:
            continue
        data = node.inputs[0]
        indices = operands(node, position + 1)[position]
        if data is None or indices is None or indices.const_value is not None or not (data.dtype and indices.dtype):
            continue
        _IndexingNode(model, node).clamp(position)


class _IndexingNode:
    """Rewrites one node that takes indices, with only such operators as mean the same in every opset from 11 on."""

    def __init__(self, model: ir.Model, node: ir.Node) -> None:
        self._op = Writer(model, node)
        self._node = node

    def clamp(self, position: int) -> None:
        """Keeps the indices, which are the operand at this position, within their range."""
        op = self._op
        node = self._node
        given = node.inputs[position]
        assert given is not None
        assert node.graph is not None
        indices = op.cast(given, _INT64)
        least, most = self._limits(indices)
        is_low = op.Less(indices, least)
        is_high = op.Greater(indices, most)
        clamped = op.Where(is_low, least, op.Where(is_high, most, indices))
        node.replace_input_with(position, clamped)
        node.graph.insert_before(node, op.nodes)
        op.nodes.clear()
        self._discard(is_low, is_high)

    def _limits(self, indices: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Returns the least and the greatest valid index."""
        op = self._op
        node = self._node
        shape = op.Shape(node.inputs[1 if node.op_type == "RotaryEmbedding" else 0])
        if node.op_type.endswith("ND"):
            axes = op.Add(op.Range(0, self._size(indices, -1), 1), attribute(node, "batch_dims", 0))
        else:
            axes = op.constant(attribute(node, "axis", -2 if node.op_type == "TensorScatter" else 0))
        count = op.Gather(shape, axes)
        if node.op_type == "TensorScatter":
            is_circular = attribute(node, "mode", "linear") == "circular"
            most = op.constant(2**62) if is_circular else op.Sub(count, self._size(node.inputs[1], axes))
            return op.constant(0), most
        return op.constant(0) if node.op_type == "RotaryEmbedding" else op.Neg(count), op.Sub(count, 1)

    def _last_axes(self, value: ir.Value, count: int) -> tuple[list[object], dict[str, object], int, int]:
        """Returns the arguments of an Unsqueeze that appends axes, which it takes as an attribute before opset 13."""
        axes = list(range(-count, 0))
        opset = self._op.model.opset_imports[""]
        return ([value], {"axes": axes}, 1, opset) if opset < 13 else ([value, axes], {}, 1, opset)

    def _size(self, value: ir.Value | None, axis: int | ir.Value) -> ir.Value:
        return self._op.Gather(self._op.Shape(value), axis)

    def _discard(self, is_low: ir.Value, is_high: ir.Value) -> None:
        """Puts zeros, or the cache as it was, in place of what a clamped index gave."""
        op = self._op
        node = self._node
        data = node.inputs[0]
        result = node.outputs[0]
        assert data is not None
        assert node.graph is not None
        has_where = data.dtype in (ir.DataType.FLOAT, ir.DataType.INT32, _INT64)
        if node.op_type not in ("Gather", "GatherElements", "TensorScatter") or data.shape is None or not has_where:
            return
        rank = len(data.shape)
        is_outside = op.Or(is_low, is_high)
        trailing = {"Gather": rank - 1 - attribute(node, "axis", 0) % rank, "TensorScatter": rank - 1}
        count = trailing.get(node.op_type, 0)
        if count:
            is_outside = op.node("Unsqueeze", *self._last_axes(is_outside, count)).outputs[0]
        chosen = op.Where(is_outside, data if node.op_type == "TensorScatter" else op.constant(0, data.dtype), result)
        chosen.type = result.type
        chosen.shape = result.shape
        result.replace_all_uses_with(chosen, replace_graph_outputs=True)
        op.nodes[-1].replace_input_with(2, result)
        node.graph.insert_after(node, op.nodes)
