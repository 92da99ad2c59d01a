"""`x + zeros_like(x)` is `x`. After a convolution, the addition makes TensorRT's compiler fail.

The one difference is the sign of a zero, since -0.0 + 0.0 is 0.0.
"""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, made_by
from trt_ep.graph.rewrite import Results, Rules, Writer

rules = Rules()


@rules.on("Add")
def _drop_added_zeros(op: Writer, node: ir.Node) -> Results:
    for kept, added in (node.inputs, node.inputs[::-1]):
        fill = made_by(added, "ConstantOfShape")
        shape = fill and made_by(fill.inputs[0], "Shape")
        if fill and shape and shape.inputs[0] is kept and not attribute(shape, "start"):
            value = attribute(fill, "value")
            if attribute(shape, "end") is None and (value is None or not value.numpy().any()):
                return kept
    return None
