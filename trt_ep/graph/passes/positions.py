"""Finds the nodes that compute angles, positions, indices or sizes, which must not be rounded to 16 bits.

fp16 has 11 significant bits. A feature survives that, but position 2,049 becomes 2,048, and its rotary angle is lost.
"""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, bodies, op_of, reads
from trt_ep.graph.types import static_sizes

PRODUCTS = ("MatMul", "Gemm", "Einsum")

_MAX_COORDINATES = 4
_LAYERS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")  # Their names hold one of these.
# The operands whose small differences decide a result, however large they are.
_SENSITIVE_OPERANDS = {
    **dict.fromkeys(("Sin", "Cos", "Tan", "Floor", "Ceil", "Mod", "Range", "OneHot"), slice(0, 3)),
    **dict.fromkeys(("GridSample", "RoiAlign", "Upsample"), slice(1, 2)),
    "Resize": slice(1, 3),
    "AffineGrid": slice(0, 1),
}
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def position_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Returns the nodes on the way to a sine, an index or a size, as far back as the learned features begin."""
    nodes = list(graph.all_nodes())
    wanted = [value for node in nodes for value in _sensitive_operands(node) if value is not None]
    features = _features(nodes) if wanted else set()
    found: set[ir.Node] = set()
    while wanted:
        value = wanted.pop()
        node = value.producer()
        if node is None or node in found or value.dtype != ir.DataType.FLOAT:
            continue
        if _is_layer(node) and not features.isdisjoint(node.inputs):
            continue
        found.add(node)
        wanted += reads(node)
        wanted += (result for body in bodies(node) for result in body.outputs)
    return found


def is_narrow(product: ir.Node) -> bool:
    """Whether a product sums over no more terms than a point has coordinates."""
    shapes = [static_sizes(value) if value is not None else None for value in product.inputs]
    if op_of(product) == "MatMul":
        left, right = shapes
        terms = (left[-1] if left else None) or (right[-2:][0] if right else None)
        return terms is not None and terms <= _MAX_COORDINATES
    if op_of(product) != "Einsum" or "->" not in attribute(product, "equation"):
        return False
    operands, result = "".join(attribute(product, "equation").split()).split("->")
    summed = {letter for letter in operands if letter.isalpha()} - set(result)
    known = {
        letter: size
        for term, sizes in zip(operands.split(","), shapes, strict=False)
        for letter, size in zip(term.rpartition(".")[2][::-1], (sizes or [])[::-1], strict=False)
        if size
    }
    return len(summed) <= 1 and all(known.get(letter, _MAX_COORDINATES + 1) <= _MAX_COORDINATES for letter in summed)


def _sensitive_operands(node: ir.Node) -> tuple[ir.Value | None, ...]:
    if op_of(node) in ("Cast", "CastLike") and node.outputs[0].dtype in _INDEX_TYPES:
        return tuple(node.inputs[:1])
    return tuple(node.inputs[_SENSITIVE_OPERANDS.get(op_of(node), slice(0))])


def _is_layer(node: ir.Node) -> bool:
    return any(kind in node.op_type for kind in _LAYERS) and not is_narrow(node)


def _features(nodes: list[ir.Node]) -> set[ir.Value | None]:
    """Returns the floats that come out of a learned layer, and all floats that are computed from those."""
    features: set[ir.Value | None] = set()
    for node in nodes:
        if _is_layer(node) or not features.isdisjoint(reads(node)):
            features.update(value for value in node.outputs if value.dtype not in _INDEX_TYPES)
    return features
