"""Rough costs: enough to rank partitions, and to tell an engine that pays from one that does not."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, operands, walk
from trt_ep.graph.partition.prepared import Nodes, Prepared
from trt_ep.graph.shapes.contrib import matmul_axes
from trt_ep.graph.types import static_sizes

FREE_DIMENSION = 64
# In operations of the fallback: what one node costs it however small, and what an engine's launch and transfers cost.
NODE_COST = 20_000
LAUNCH_COST = 1_000_000
TRANSFER_COST = 16

_MOVES_ONLY = {"Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_WEIGHT_OPERAND = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "FusedConv": 1, "NhwcConv": 1, "NhwcFusedConv": 1}
_PROJECTING_ATTENTIONS = {"Attention", "QAttention", "PackedAttention"}  # In ONNX Runtime's domain.
_PAST_KEY_OPERAND = {"Attention": 4, "GroupQueryAttention": 3, "MultiHeadAttention": 6}


def flops(nodes: Iterable[ir.Node]) -> float:
    """The nodes' operations, with every free dimension taken as FREE_DIMENSION and every body run once."""
    return float(sum(_flops(inner) for node in nodes for inner in walk(node)))


def pays(prepared: Prepared, nodes: Nodes, on_fallback: Collection[ir.Node]) -> bool:
    """Whether an engine saves more than it costs to launch it and to move tensors to and from the host."""
    inputs, outputs = prepared.boundary(nodes)
    moved = [value for value in inputs if value.producer() is None or value.producer() in on_fallback]
    moved += [v for v in outputs if v.is_graph_output() or any(node in on_fallback for node in prepared.readers[v])]
    cost = LAUNCH_COST + TRANSFER_COST * sum(math.prod(_shape(value)) for value in moved)
    return flops(nodes) + NODE_COST * len(nodes) >= cost


def _shape(value: ir.Value | None) -> list[int]:
    sizes = None if value is None else static_sizes(value)
    return [FREE_DIMENSION if size is None else size for size in ([None] if sizes is None else sizes)] or [1]


def _flops(node: ir.Node) -> int:
    op = node.op_type
    if op in _MOVES_ONLY or not node.outputs:
        return 0
    shapes = list(map(_shape, operands(node, 4)))
    results = math.prod(_shape(node.outputs[0]))
    if op in _WEIGHT_OPERAND:
        return 2 * results * math.prod(shapes[_WEIGHT_OPERAND[op]][1:])
    if op == "ConvTranspose":
        return 2 * math.prod(shapes[0]) * math.prod(shapes[1][1:])
    if "MatMul" in op or "Gemm" in op or op == "Einsum":
        return _product_flops(node, shapes, results)
    if op.endswith(("LSTM", "GRU", "RNN")):
        return 2 * math.prod(shapes[0][:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
    if op.endswith("Attention"):
        return _attention_flops(node, shapes, results)
    return max([results, *(math.prod(_shape(value)) for value in node.inputs if value and not value.is_initializer())])


def _product_flops(node: ir.Node, shapes: list[list[int]], results: int) -> int:
    left = shapes[0]
    if "K" in node.attributes and "N" in node.attributes:  # The weight is packed, so its shape tells nothing.
        return 2 * math.prod(left[:-1]) * int(attribute(node, "K") * attribute(node, "N"))
    if node.op_type == "QGemm":  # Often only the rank of its result is known.
        return 2 * left[-1 if attribute(node, "transA") else 0] * math.prod(shapes[3])
    return 2 * results * left[matmul_axes(node, "A", len(left))[-1]]


def _attention_flops(node: ir.Node, shapes: list[list[int]], results: int) -> int:
    """Two products between each query and each key, and for some operators the projection before them."""
    query, key = shapes[:2]
    projects = bool(node.domain) and node.op_type in _PROJECTING_ATTENTIONS
    holder = query if projects or operands(node, 2)[1] is None else key
    keys = holder[2] if len(holder) == 4 else holder[:2][-1]
    position = _PAST_KEY_OPERAND.get(node.op_type)
    if position and (past := operands(node, position + 1)[position]):
        keys += _shape(past)[-2:][0]
    return 4 * results * keys + (2 * math.prod(query[:-1]) * math.prod(key) if projects else 0)
