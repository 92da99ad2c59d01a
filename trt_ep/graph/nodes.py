"""Small questions about onnx_ir's nodes and values, and small edits to its graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from trt_ep.graph.context import ModelContext
from trt_ep.spec.dtypes import Array


def op_of(node: ir.Node) -> str:
    """Returns the operator with its domain, so that a custom operator is never taken for a standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def label(node: ir.Node) -> str:
    """Returns the name by which messages refer to the node."""
    return f"{node.name} ({node.op_type})"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Returns an attribute's value, or `default` if the node lacks it. The operator's schema decides its type."""
    return node.attributes[name].value if name in node.attributes else default


def operands(node: ir.Node, count: int) -> list[ir.Value | None]:
    """Returns the first `count` inputs, with None for each that is left out."""
    return [*node.inputs, *[None] * count][:count]


def required(node: ir.Node, count: int) -> list[ir.Value]:
    """Returns the first `count` inputs. Raises ValueError if one is left out."""
    given = [value for value in node.inputs[:count] if value is not None]
    if len(given) < count:
        raise ValueError(f"it needs its first {count} inputs")
    return given


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    """Yields the graphs in a node's attributes."""
    for each in node.attributes.data.values():
        if each.type == ir.AttributeType.GRAPH:
            yield each.value
        elif each.type == ir.AttributeType.GRAPHS:
            yield from each.value


def has_body(node: ir.Node) -> bool:
    """Returns whether any of the node's attributes is a graph."""
    return bool(node.attributes.data) and next(bodies(node), None) is not None


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Returns the nodes in the order of onnx_ir's `all_nodes`, in a third of its time."""
    nodes = []
    for node in graph:
        nodes.append(node)
        if node.attributes.data:
            for body in bodies(node):
                nodes += all_nodes(body)
    return nodes


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """Returns the graph, and then its bodies in the order of onnx_ir's `subgraphs`."""
    graphs = [graph]
    for node in graph:
        if node.attributes.data:
            for body in bodies(node):
                graphs += all_graphs(body)
    return graphs


def walk(node: ir.Node) -> Iterator[ir.Node]:
    """Yields the node, and then all nodes in its bodies."""
    yield node
    for body in bodies(node):
        yield from all_nodes(body)


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yields every named value: the graph's own, and then those of its bodies."""
    for each in all_graphs(graph):
        yield from each.inputs
        yield from each.initializers.values()
        yield from (value for node in each for value in node.outputs if value.name)


def reads(node: ir.Node) -> list[ir.Value]:
    """Returns the node's inputs, and the values that its bodies capture from outside."""
    if not has_body(node):
        return [value for value in dict.fromkeys(node.inputs) if value is not None]
    inner_graphs = [graph for body in bodies(node) for graph in (body, *body.subgraphs())]
    found = [value for inner in walk(node) for value in inner.inputs]
    found += [value for graph in inner_graphs for value in graph.outputs]
    return [value for value in dict.fromkeys(found) if value is not None and value.graph not in inner_graphs]


def is_used(value: ir.Value) -> bool:
    """Returns whether a node reads the value, or a graph has it as an output."""
    return bool(value.uses()) or value.is_graph_output()


def is_quantizer(node: ir.Node) -> bool:
    """Returns whether the node is a QuantizeLinear, a DequantizeLinear or a DynamicQuantizeLinear."""
    return node.op_type.endswith(("QuantizeLinear", "DequantizeLinear"))


def constant(value: ir.Value | None) -> Array | None:
    """Returns the contents of a constant, or None for any other value."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """Returns the number in a constant that has one element, or None for any other value."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    return float(value.const_value.numpy().item())


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """Returns the node that produces the value if it is one of these operators, and otherwise None."""
    node = None if value is None else value.producer()
    if node is None or op_of(node) not in ops:
        return None
    return node


def add_constant(model: ir.Model, tensor: ir.TensorProtocol) -> ir.Value:
    """Adds the tensor as an initializer of the main graph, where bodies can read it too, and returns its value."""
    context = ModelContext(model)
    context.constant_count += 1
    value = ir.Value(name=f"trt_ep/constant_{context.constant_count}", const_value=tensor)
    type_from_contents(value)
    model.graph.register_initializer(value)
    return value


def type_from_contents(value: ir.Value) -> None:
    """Gives a constant the type and the shape of its tensor."""
    assert value.const_value is not None
    value.type = ir.TensorType(value.const_value.dtype)
    value.shape = ir.Shape(value.const_value.shape.numpy())


def prune(graph: ir.Graph) -> None:
    """Drops the nodes and constants that no output needs.

    onnx_ir's RemoveUnusedNodesPass also changes the nodes that stay, and keeps whatever a dropped body captured.
    """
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
