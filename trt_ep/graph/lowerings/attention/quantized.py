"""Notes each attention whose scores or weights are quantized. trt_ep cannot restate it and still round as it does."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.rewrite import Results, Rules, Writer

NOTE = "its attention is quantized, and stays as written. Only the scratch memory shows whether TensorRT fuses it"

_PRODUCTS = ("MatMul", "QLinearMatMul")
_SOFTMAXES = ("Softmax", "QLinearSoftmax")
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "QLinearAdd", "QLinearMul", "QLinearWhere", "QLinearSoftmax")
_ELEMENTWISE = ("Add", "Mul", "Div", "Where", "Max", "Cast", "Identity", "Reshape", *_QUANTIZED)
_LONGEST_PATH = 16

rules = Rules()


@rules.on(*_PRODUCTS)
def _note(op: Writer, node: ir.Node) -> Results:
    to_softmax = _path_back(node.inputs[0], _SOFTMAXES)
    to_product = _path_back(to_softmax[-1].inputs[0], _PRODUCTS) if to_softmax else []
    if to_product and any(step.op_type in _QUANTIZED for step in (*to_softmax, *to_product)):
        op.note_unchanged(NOTE)
    return None


def _path_back(value: ir.Value | None, ends: tuple[str, ...]) -> list[ir.Node]:
    """Returns the nodes from the value back to the nearest of these operators, or nothing if none is near."""
    start = value.producer() if value else None
    paths = {start: [start]} if start else {}
    for _ in range(_LONGEST_PATH):
        longer: dict[ir.Node, list[ir.Node]] = {}
        for node, path in paths.items():
            if node.op_type in ends:
                return path
            if node.op_type in _ELEMENTWISE:
                longer |= {earlier: [*path, earlier] for earlier in node.predecessors()}
        paths = longer
    return []
