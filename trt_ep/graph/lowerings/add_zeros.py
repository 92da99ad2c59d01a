"""`x + zeros_like(x)` only turns -0.0 into 0.0. After a convolution, the addition makes TensorRT's compiler fail."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.signed_zeros import sign_may_show, with_positive_zeros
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
            filler = np.zeros((), np.float32) if value is None else value.numpy().astype(np.float32)
            if kept is not None and attribute(shape, "end") is None and not filler.any():
                return _plus_zero(op, node, kept, bool(np.signbit(filler).all()))
    return None


def _plus_zero(op: Writer, node: ir.Node, x: ir.Value, is_negative: bool) -> ir.Value:
    is_integer = x.dtype is not None and x.dtype.is_integer()
    if is_integer or is_negative or not sign_may_show(node.outputs[0]):
        return x
    return with_positive_zeros(op, x)
