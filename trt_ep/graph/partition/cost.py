"""Estimates costs roughly, to rank partitions and to tell whether an engine is worth its transfers."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, operands, walk
from trt_ep.graph.partition.prepared import Nodes, Prepared
from trt_ep.graph.shapes.contrib import matmul_axes
from trt_ep.graph.types import static_sizes
from trt_ep.spec.findings import TYPICAL_SIZE

# These costs are counted in arithmetic operations of the fallback.
NODE_COST = 20_000  # The fallback spends this on a node, however small it is.
LAUNCH_COST = 1_000_000  # Each run of an engine costs this.
TRANSFER_COST = 16  # Each element that moves to or from the host costs this.

_MOVES_ONLY = {"Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_WEIGHT_OPERAND = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "FusedConv": 1, "NhwcConv": 1, "NhwcFusedConv": 1}
_PROJECTING_ATTENTIONS = {"Attention", "QAttention", "PackedAttention"}  # These are in ONNX Runtime's domain.
_PAST_KEY_OPERAND = {"Attention": 4, "GroupQueryAttention": 3, "MultiHeadAttention": 6}

ShapeOf = Callable[[ir.Value | None], list[int]]


def flops(nodes: Iterable[ir.Node]) -> float:
    """Returns the nodes' operations, with every free dimension taken as TYPICAL_SIZE and every body run once."""
    return float(sum(node_flops(inner, _shape) for node in nodes for inner in walk(node)))


def pays(prepared: Prepared, nodes: Nodes, on_fallback: Collection[ir.Node]) -> bool:
    """Returns whether an engine saves more than it costs to launch it and to move tensors to and from the host."""
    inputs, outputs = prepared.boundary(nodes)
    moved = [value for value in inputs if value.producer() is None or value.producer() in on_fallback]
    for value in outputs:
        if value.is_graph_output() or any(node in on_fallback for node in prepared.readers[value]):
            moved.append(value)
    cost = LAUNCH_COST + TRANSFER_COST * sum(math.prod(_shape(value)) for value in moved)
    return flops(nodes) + NODE_COST * len(nodes) >= cost


def _shape(value: ir.Value | None) -> list[int]:
    """Returns a typical shape for the value, with at least one axis."""
    sizes = None if value is None else static_sizes(value)
    if sizes is None:
        return [TYPICAL_SIZE]
    return [TYPICAL_SIZE if size is None else size for size in sizes] or [1]


def node_flops(node: ir.Node, shape_of: ShapeOf) -> int:
    """Returns the operations of one node, without its bodies."""
    op = node.op_type
    if op in _MOVES_ONLY or not node.outputs:
        return 0
    shapes = list(map(shape_of, operands(node, 4)))
    results = math.prod(shape_of(node.outputs[0]))
    if op in _WEIGHT_OPERAND:
        return 2 * results * math.prod(shapes[_WEIGHT_OPERAND[op]][1:])
    if op == "ConvTranspose":
        return 2 * math.prod(shapes[0]) * math.prod(shapes[1][1:])
    if "MatMul" in op or "Gemm" in op or op == "Einsum":
        return _product_flops(node, shapes, results)
    if op.endswith(("LSTM", "GRU", "RNN")):
        return 2 * math.prod(shapes[0][:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
    if op.endswith("Attention"):
        return _attention_flops(node, shapes, results, shape_of)
    input_sizes = [math.prod(shape_of(value)) for value in node.inputs if value and not value.is_initializer()]
    return max([results, *input_sizes])


def _product_flops(node: ir.Node, shapes: list[list[int]], results: int) -> int:
    left = shapes[0]
    if "K" in node.attributes and "N" in node.attributes:  # The weight is packed, so its shape tells nothing.
        return 2 * math.prod(left[:-1]) * int(attribute(node, "K") * attribute(node, "N"))
    if node.op_type == "QGemm":  # Often only the rank of its result is known.
        return 2 * left[-1 if attribute(node, "transA") else 0] * math.prod(shapes[3])
    return 2 * results * left[matmul_axes(node, "A", len(left))[-1]]


def _attention_flops(node: ir.Node, shapes: list[list[int]], results: int, shape_of: ShapeOf) -> int:
    """Counts two products between each query and each key, and for some operators the projection before them."""
    query, key = shapes[:2]
    projects = bool(node.domain) and node.op_type in _PROJECTING_ATTENTIONS
    has_own_keys = not projects and operands(node, 2)[1] is not None
    key_shape = key if has_own_keys else query
    key_count = key_shape[2] if len(key_shape) == 4 else key_shape[:2][-1]
    position = _PAST_KEY_OPERAND.get(node.op_type)
    if position and (past := operands(node, position + 1)[position]):
        key_count += shape_of(past)[-2:][0]
    total = 4 * results * key_count
    if projects:
        total += 2 * math.prod(query[:-1]) * math.prod(key)  # The second input is then the projection's weight.
    return total
