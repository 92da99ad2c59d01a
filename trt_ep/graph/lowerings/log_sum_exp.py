"""`log(sum(exp(x)))` in a float16 model is computed in float32, as ONNX Runtime computes it.

In float16 the exponential overflows from 11.1 on, and a sum near 1 loses the small terms that its logarithm is made of.
"""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import made_by
from trt_ep.graph.rewrite import OPSET, Results, Rules, Writer

rules = Rules()


@rules.on("Log")
def _in_float32(op: Writer, node: ir.Node) -> Results:
    total = made_by(node.inputs[0], "ReduceSum")
    power = total and made_by(total.inputs[0], "Exp")
    if not (total and power) or node.outputs[0].dtype != ir.DataType.FLOAT16:
        return None
    inputs = [op.Exp(op.Cast(*power.inputs, to=ir.DataType.FLOAT)), *total.inputs[1:]]
    (wide,) = op.node("ReduceSum", inputs, dict(total.attributes), version=total.version or OPSET).outputs
    return op.Cast(op.Log(wide), to=ir.DataType.FLOAT16)
