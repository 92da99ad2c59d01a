"""TensorRT refuses some operators for an optional output, even one that nothing reads."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import is_used, operands
from trt_ep.graph.rewrite import OPSET, Results, Rules, Writer

rules = Rules()


@rules.on("MaxPool", "LayerNormalization", "Dropout", "Attention")
def _drop_unused_outputs(op: Writer, node: ir.Node) -> Results:
    if len(node.outputs) == 1 or any(map(is_used, node.outputs[1:])):
        return None
    if node.op_type == "Attention" and operands(node, 5)[4] is not None:
        return None  # A past is valid only together with a present.
    return op.node(node.op_type, node.inputs, dict(node.attributes), version=node.version or OPSET).outputs
