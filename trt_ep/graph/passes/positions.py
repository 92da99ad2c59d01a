"""Finds the nodes that compute angles, positions, indices or sizes, which must not be rounded to 16 bits.

fp16 has 11 significant bits. A feature survives that, but position 2,049 becomes 2,048, and its rotary angle is lost.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trt_ep.graph.nodes import all_nodes, attribute, bodies, op_of, reads
from trt_ep.graph.types import static_sizes

PRODUCTS = ("MatMul", "Gemm", "Einsum")

_MAX_COORDINATES = 4
_LAYERS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")  # A layer's name holds one of these.
# Small differences in these operands decide an operator's result, however large the operands are.
_SENSITIVE_OPERANDS = {
    **dict.fromkeys(("Sin", "Cos", "Tan", "Floor", "Ceil", "Mod", "Range", "OneHot"), slice(0, 3)),
    **dict.fromkeys(("GridSample", "RoiAlign", "Upsample"), slice(1, 2)),
    "Resize": slice(1, 3),
    "AffineGrid": slice(0, 1),
}
# These operators are as sensitive, but models apply them to learned features too, which need no protection.
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ArgMax", "ArgMin", "TopK", "Round")
# These operators give positions, distances or their multiples when all that they read is of that kind.
_ARITHMETIC = (
    *("Cast", "Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Concat"),
    *("Slice", "Split", "Gather", "Pad", "Trilu", "Where", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max"),
    *("Clip", "CumSum", "ReduceSum"),
)
_COUNTING = ("Shape", "Size", "ArgMax", "ArgMin", "NonZero")
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def position_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Finds the nodes on the way to a sine, an index, a size, a comparison or a product of positions.

    Returns them as far back as the learned features begin.
    """
    nodes = all_nodes(graph)
    features = _features(nodes)
    found = _products_of_positions(nodes, features)
    wanted = [value for node in found for value in node.inputs]
    wanted += (value for node in nodes for value in _sensitive_operands(node, features))
    while wanted:
        value = wanted.pop()
        if value is None or value.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            continue
        node = value.producer()
        if node is None or node in found:
            continue
        if _is_layer(node) and not features.isdisjoint(node.inputs):
            continue
        found.add(node)
        wanted += reads(node)
        wanted += (result for body in bodies(node) for result in body.outputs)
    return found


def is_narrow(product: ir.Node) -> bool:
    """Returns whether a product sums over no more terms than a point has coordinates."""
    terms = None
    if op_of(product) == "MatMul":
        terms = _matmul_terms(product)
    elif op_of(product) == "Einsum":
        terms = _einsum_terms(product)
    return terms is not None and terms <= _MAX_COORDINATES


def _sizes(value: ir.Value | None) -> list[int | None]:
    """Returns the value's fixed sizes, or nothing if its rank is unknown."""
    if value is None:
        return []
    return static_sizes(value) or []


def _matmul_terms(product: ir.Node) -> int | None:
    """Returns how many terms a MatMul sums over, or None if that is unknown."""
    left, right = map(_sizes, product.inputs)
    if left and left[-1]:
        return left[-1]
    if len(right) > 1:
        return right[-2]
    return right[0] if right else None


def _einsum_terms(product: ir.Node) -> int | None:
    """Returns how many terms an Einsum sums over, or None if that is unknown or it sums over several axes."""
    operands, arrow, result = "".join(attribute(product, "equation").split()).partition("->")
    summed = {letter for letter in operands if letter.isalpha()} - set(result)
    if not arrow or len(summed) > 1:
        return None
    if not summed:
        return 1
    for term, value in zip(operands.split(","), product.inputs, strict=False):
        after_ellipsis = term.rpartition(".")[2]
        for letter, size in zip(reversed(after_ellipsis), reversed(_sizes(value)), strict=False):
            if letter in summed and size:
                return size
    return None


def _sensitive_operands(node: ir.Node, features: set[ir.Value | None]) -> Sequence[ir.Value | None]:
    """Returns the node's operands that must not be rounded."""
    if op_of(node) in ("Cast", "CastLike") and node.outputs[0].dtype in _INDEX_TYPES:
        return node.inputs[:1]
    if op_of(node) in _COMPARISONS:
        return [value for value in node.inputs if value not in features]
    return node.inputs[_SENSITIVE_OPERANDS.get(op_of(node), slice(0))]


def _is_layer(node: ir.Node) -> bool:
    return any(kind in node.op_type for kind in _LAYERS) and not is_narrow(node)


def _features(nodes: list[ir.Node]) -> set[ir.Value | None]:
    """Returns the floats that come out of a learned layer, and all floats that are computed from those."""
    features: set[ir.Value | None] = set()
    for node in nodes:
        if _is_layer(node) or not features.isdisjoint(reads(node)):
            features.update(value for value in node.outputs if value.dtype not in _INDEX_TYPES)
    return features


def _products_of_positions(nodes: list[ir.Node], features: set[ir.Value | None]) -> set[ir.Node]:
    """Returns the products that multiply positions with anything but features, as ALiBi does with its slopes.

    A position is a float that comes from a Range or from integers, by arithmetic with constants and other positions.
    """
    positions: set[ir.Value | None] = set()
    accumulators: set[ir.Value | None] = set()  # A quantized layer gives integers that are no positions.
    products = set()
    for node in nodes:
        operator = op_of(node)
        if operator not in _COUNTING and (_is_layer(node) or not accumulators.isdisjoint(node.inputs)):
            accumulators.update(value for value in node.outputs if value.dtype in _INDEX_TYPES)
        if operator in PRODUCTS:
            if not positions.isdisjoint(node.inputs) and features.isdisjoint(node.inputs):
                products.add(node)
        elif _starts_positions(node) and accumulators.isdisjoint(node.inputs):
            positions.update(node.outputs)
        elif operator in _ARITHMETIC:
            computed = [each for each in node.inputs if _is_computed_float(each)]
            if computed and positions.issuperset(computed):
                positions.update(node.outputs)
    return products


def _starts_positions(node: ir.Node) -> bool:
    """Returns whether the node is a Range of floats, or a Cast from integers to floats."""
    if op_of(node) not in ("Range", "Cast", "CastLike") or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    source = node.inputs[0]
    return node.op_type == "Range" or (source is not None and source.dtype in _INDEX_TYPES)


def _is_computed_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT and value.const_value is None
