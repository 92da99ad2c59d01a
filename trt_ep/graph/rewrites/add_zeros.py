"""`x + zeros_like(x)` is `x`. After a convolution, the addition makes TensorRT's compiler fail.

The one difference is the sign of a zero, since -0.0 + 0.0 is 0.0.
"""

from __future__ import annotations

import onnx

from trt_ep.graph.model import Graph, Node, attribute


def drop_added_zeros(graph: Graph) -> None:
    for index, node in enumerate(graph.nodes):
        if node.op == "Add" and len(node.inputs) == 2:
            for kept, added in (node.inputs, node.inputs[::-1]):
                if _is_zeros_like(graph, added, kept):
                    graph.nodes[index] = Node(onnx.helper.make_node("Identity", [kept], node.outputs, node.proto.name))
                    break
    graph.prune()


def _is_zeros_like(graph: Graph, name: str, other: str) -> bool:
    fill = _made_by(graph, name, "ConstantOfShape")
    shape = fill and _made_by(graph, fill.inputs[0], "Shape")
    if not fill or not shape or shape.inputs != (other,):
        return False
    if attribute(shape.proto, "start", 0) != 0 or attribute(shape.proto, "end") is not None:
        return False
    value = attribute(fill.proto, "value")
    return value is None or not onnx.numpy_helper.to_array(value).any()


def _made_by(graph: Graph, name: str, op: str) -> Node | None:
    node = graph.nodes[graph.producer[name]] if name in graph.producer else None
    return node if node and node.op == op else None
