"""Rough costs: enough to rank partitions, and to tell an engine that pays from one that does not."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, walk
from trt_ep.graph.prepared import Nodes, Prepared
from trt_ep.graph.types import static_sizes

FREE_DIMENSION = 64
# In operations of the fallback: what one node costs it however small, and what an engine's launch and transfers cost.
NODE_COST = 20_000
LAUNCH_COST = 1_000_000
TRANSFER_COST = 16

_MOVES_ONLY = {"Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_WEIGHT_OPERAND = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}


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
    operands = [*map(_shape, node.inputs), *[[1]] * 4]
    results = math.prod(_shape(node.outputs[0]))
    if op in _WEIGHT_OPERAND:
        return 2 * results * math.prod(operands[_WEIGHT_OPERAND[op]][1:])
    if op == "ConvTranspose":
        return 2 * math.prod(operands[0]) * math.prod(operands[1][1:])
    if "MatMul" in op or op in ("Gemm", "Einsum"):
        return 2 * results * operands[0][0 if attribute(node, "transA") == 1 else -1]
    if op in ("LSTM", "GRU", "RNN"):
        return 2 * math.prod(operands[0][:2]) * (math.prod(operands[1]) + math.prod(operands[2]))
    if op.endswith("Attention"):
        return 4 * results * operands[1][-2:][0]
    return max([results, *(math.prod(_shape(value)) for value in node.inputs if value and not value.is_initializer())])
