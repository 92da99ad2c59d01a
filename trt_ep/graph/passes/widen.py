"""Computes in float32 those of a float16 model's nodes whose context has `wants_fp32`."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.nodes import add_constant, bodies, op_of, prune

_SINGLE = ir.DataType.FLOAT
_HALF = ir.DataType.FLOAT16
_TYPED_BY_ATTRIBUTE = {"ConstantOfShape", "EyeLike", "DequantizeLinear", "RandomNormal", "RandomUniform"}


def can_widen(node: ir.Node) -> bool:
    """Whether the node computes in float16, and takes that type from its inputs alone."""
    has_half = any(value is not None and value.dtype == _HALF for value in (*node.inputs, *node.outputs))
    is_plain = not any(bodies(node)) and op_of(node) not in _TYPED_BY_ATTRIBUTE and "dtype" not in node.attributes
    return has_half and is_plain


def widen(model: ir.Model) -> None:
    """Casts the marked nodes' operands up and their results down. A value between two of them stays in float32."""
    graph = model.graph
    singles: dict[ir.Value, ir.Value] = {}
    marked = [node for node in graph if NodeContext(node).wants_fp32 and can_widen(node)]
    for node in marked:
        for position, value in enumerate(node.inputs):
            if value is None or value.dtype != _HALF:
                continue
            if value not in singles and value.const_value is not None:
                singles[value] = add_constant(model, ir.Tensor(value.const_value.numpy().astype(np.float32)))
            elif value not in singles:
                up = _cast(value, _SINGLE, node)
                graph.insert_before(node, up)
                singles[value] = up.outputs[0]
            node.replace_input_with(position, singles[value])

        for value in node.outputs:
            if value.dtype != _HALF:
                continue
            if op_of(node) == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", _SINGLE)
            down = _cast(value, _HALF, node)
            graph.insert_after(node, down)
            value.replace_all_uses_with(down.outputs[0], replace_graph_outputs=True)
            down.replace_input_with(0, value)
            value.type = ir.TensorType(_SINGLE)
            singles[down.outputs[0]] = value
    if marked:
        prune(graph)


def _cast(source: ir.Value, to: ir.DataType, beside: ir.Node) -> ir.Node:
    result = ir.Value(name=f"{source.name}/{to.name}", type=ir.TensorType(to), shape=source.shape)
    node = ir.node("Cast", [source], {"to": to}, outputs=[result])
    NodeContext(node).inherit(beside)
    return node
