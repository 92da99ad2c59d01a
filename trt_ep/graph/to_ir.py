"""Hands a model to onnx-ir, which refuses one that mentions a map or a sparse tensor."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from trt_ep.graph.model import bodies, type_name, walk


def to_ir(model: onnx.ModelProto) -> ir.Model:
    """Clears such types in `model`. Inference finds them again."""
    nodes = (*model.graph.node, *(node for function in model.functions for node in function.node))
    for graph in (model.graph, *(body for outer in nodes for node in walk(outer) for body in bodies(node))):
        for value in (*graph.input, *graph.output, *graph.value_info):
            name = type_name(value.type)
            if "map(" in name or "sparse_tensor(" in name:
                value.ClearField("type")
    return ir.from_proto(model)
