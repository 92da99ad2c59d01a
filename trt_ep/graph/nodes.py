"""Small questions about onnx_ir's nodes and values, and small edits to its graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from trt_ep.spec.dtypes import Array


def op_of(node: ir.Node) -> str:
    """The operator with its domain, so that a foreign one never passes for the standard one of that name."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def label(node: ir.Node) -> str:
    """The node as messages name it."""
    return f"{node.name} ({node.op_type})"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value."""
    return node.attributes[name].value if name in node.attributes else default


def operands(node: ir.Node, count: int) -> list[ir.Value | None]:
    """The first `count` inputs, with None for each that is left out."""
    return [*node.inputs, *[None] * count][:count]


def required(node: ir.Node, count: int) -> list[ir.Value]:
    """The first `count` inputs. Raises ValueError if one is left out."""
    given = [value for value in node.inputs[:count] if value is not None]
    if len(given) < count:
        raise ValueError(f"it needs its first {count} inputs")
    return given


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    """The graphs in a node's attributes."""
    for each in node.attributes.values():
        if each.type == ir.AttributeType.GRAPH:
            yield each.value
        elif each.type == ir.AttributeType.GRAPHS:
            yield from each.value


def walk(node: ir.Node) -> Iterator[ir.Node]:
    """The node, then all nodes in its bodies."""
    yield node
    for body in bodies(node):
        yield from body.all_nodes()


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every named value: the graph's own, and then those of its bodies."""
    for each in (graph, *graph.subgraphs()):
        yield from each.inputs
        yield from each.initializers.values()
        yield from (value for node in each for value in node.outputs if value.name)


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the values that its bodies capture."""
    inside = [each for body in bodies(node) for each in (body, *body.subgraphs())]
    found = [value for each in walk(node) for value in each.inputs] + [v for body in inside for v in body.outputs]
    return [value for value in dict.fromkeys(found) if value is not None and value.graph not in inside]


def is_used(value: ir.Value) -> bool:
    """Whether a node reads it, or it is an output."""
    return bool(value.uses()) or value.is_graph_output()


def constant(value: ir.Value | None) -> Array | None:
    """The contents of a constant, or None for any other value."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant that has one element, or None for any other value."""
    tensor = None if value is None else value.const_value
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that produces the value, if it is one of these operators."""
    node = value.producer() if value is not None else None
    return node if node is not None and op_of(node) in ops else None


def add_constant(model: ir.Model, tensor: ir.TensorProtocol) -> ir.Value:
    """Constants are initializers of the main graph, also those that bodies read."""
    count = model.meta["constants"] = model.meta.get("constants", 0) + 1
    value = ir.Value(
        name=f"trt_ep/constant_{count}", type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy())
    )
    value.const_value = tensor
    model.graph.register_initializer(value)
    return value


def prune(graph: ir.Graph) -> None:
    """Drops the nodes and constants that no output needs."""
    for node in reversed(graph):
        needed = any(map(is_used, node.outputs))
        for body in bodies(node):
            if not needed:
                body.outputs.clear()  # The body's nodes would otherwise go on using the values that they capture.
            prune(body)
        if not needed:
            graph.remove(node, safe=True)
    for name in [name for name, value in graph.initializers.items() if not is_used(value)]:
        del graph.initializers[name]
