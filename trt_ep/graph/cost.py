"""Rough costs: enough to rank partitions, and to tell an engine that pays from one that does not."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from trt_ep.graph.extract import boundary
from trt_ep.graph.model import Graph, Node, attribute, walk

FREE_DIMENSION = 64
# In operations of the fallback: what one node costs it however small, and what an engine's launch and transfers cost.
NODE_COST = 20_000
LAUNCH_COST = 1_000_000
TRANSFER_COST = 16

_MOVES_ONLY = {"Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_WEIGHT_OPERAND = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}


def flops(graph: Graph, nodes: Iterable[int]) -> float:
    return float(sum(_flops(graph, graph.nodes[index]) for index in nodes))


def pays(graph: Graph, nodes: tuple[int, ...], on_fallback: Collection[int]) -> bool:
    """Whether an engine saves more than it costs to launch it and to move tensors to and from the host."""
    inputs, outputs = boundary(graph, nodes)
    moved = [name for name in inputs if name not in graph.producer or graph.producer[name] in on_fallback]
    moved += [
        name
        for name in outputs
        if any(i in on_fallback for i in graph.consumers.get(name, ())) or name in graph.outputs
    ]
    cost = LAUNCH_COST + TRANSFER_COST * sum(math.prod(_shape(graph, name)) for name in moved)
    return flops(graph, nodes) + NODE_COST * len(nodes) >= cost


def _shape(graph: Graph, name: str) -> list[int]:
    shape = graph.spec(name).shape
    return [size if isinstance(size, int) else FREE_DIMENSION for size in ((None,) if shape is None else shape)]


def _flops(graph: Graph, node: Node) -> int:
    if node.op in _MOVES_ONLY or not node.outputs:
        return 0
    operands = [_shape(graph, name) or [1] for name in node.proto.input]
    results = math.prod(_shape(graph, node.outputs[0]))
    if node.op in _WEIGHT_OPERAND:
        return 2 * results * math.prod(operands[_WEIGHT_OPERAND[node.op]][1:])
    if node.op == "ConvTranspose":
        return 2 * math.prod(operands[0]) * math.prod(operands[1][1:])
    if "MatMul" in node.op or node.op in ("Gemm", "Einsum"):
        return 2 * results * operands[0][0 if attribute(node.proto, "transA") == 1 else -1]
    if node.op in ("LSTM", "GRU", "RNN"):
        return 2 * math.prod(operands[0][:2]) * (math.prod(operands[1]) + math.prod(operands[2]))
    if node.op.endswith("Attention") and len(operands) > 1:
        return 4 * results * operands[1][-2:][0]
    largest = max([results, *(math.prod(_shape(graph, name)) for name in node.inputs if name not in graph.constants)])
    # Shapes inside bodies are not inferred, so a product there counts as one over a free dimension.
    inner = (2 * FREE_DIMENSION if n.op_type in ("MatMul", "Gemm", "Conv") else 1 for n in walk(node.proto))
    return largest * sum(inner)
