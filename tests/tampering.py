"""Ways to make the emulator compute as a GPU might: with TF32, or with a kernel that is wrong."""

import itertools

import numpy as np
import onnx_ir as ir

from trt_ep.emulator import Emulator

_names = (f"tampered_{count}" for count in itertools.count())


def tampered(change):
    """An emulator that has `change(node)` edit every node of every engine."""
    device = Emulator()
    device._machine.tamper = lambda model: [change(node) for node in list(model.graph.all_nodes())]
    return device


def _before(node, op_type, *inputs):
    values = []
    for given in inputs:
        if not isinstance(given, ir.Value):
            literal = ir.node("Constant", [], {"value": ir.tensor(given)}, outputs=[ir.Value(name=next(_names))])
            node.graph.insert_before(node, literal)
            given = literal.outputs[0]
        values.append(given)
    node.graph.insert_before(node, made := ir.node(op_type, values, outputs=[ir.Value(name=next(_names))]))
    return made.outputs[0]


def tf32(node):
    """Rounds a product's operands to 11 significant bits, by Veltkamp's splitting."""
    if node.op_type in ("MatMul", "Gemm", "Conv", "ConvTranspose") and node.outputs[0].dtype == ir.DataType.FLOAT:
        for position, x in enumerate(node.inputs[:2]):
            scaled = _before(node, "Mul", x, np.array(2**13 + 1, np.float32))
            node.replace_input_with(position, _before(node, "Sub", scaled, _before(node, "Sub", scaled, x)))


def reordered(node):
    """Sums a MatMul's products in the opposite order, as another kernel might."""
    if node.op_type == "MatMul" and all(x.shape is not None and len(x.shape) >= 2 for x in node.inputs):
        for position, (x, axis) in enumerate(zip(node.inputs, (-1, -2), strict=True)):
            bounds = (np.array([n]) for n in (-1, -(2**62), axis, -1))
            node.replace_input_with(position, _before(node, "Slice", x, *bounds))


def like_a_gpu(node):
    reordered(node)
    tf32(node)


def wrong(op_type):
    """A change under which this operator sees its first input halved."""

    def change(node):
        if node.op_type == op_type:
            half = np.array(0.5, node.inputs[0].dtype.numpy())
            node.replace_input_with(0, _before(node, "Mul", node.inputs[0], half))

    return change
