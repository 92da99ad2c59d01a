"""The elementwise operators of `ai.onnx.ml`, with which scikit-learn's pipelines begin."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import attribute
from trt_ep.graph.rewrite import Results, Rules, Writer

rules = Rules()


@rules.on("ai.onnx.ml.Scaler")
def _scaler(op: Writer, node: ir.Node) -> Results:
    (x,) = node.inputs
    offset = attribute(node, "offset")
    scale = attribute(node, "scale")
    if x is None or not x.shape or not scale or len(offset or ()) != len(scale):
        return None
    if len(scale) > 1 and len(x.shape) > 2:
        return None  # ONNX Runtime then counts features by axis 1, and yet steps through them along the last.
    return op.Mul(op.Sub(op.cast(x, ir.DataType.FLOAT), offset), scale)


@rules.on("ai.onnx.ml.Binarizer")
def _binarizer(op: Writer, node: ir.Node) -> Results:
    (x,) = node.inputs
    if x is None or x.dtype != ir.DataType.FLOAT:
        return None
    return op.Cast(op.Greater(x, attribute(node, "threshold", 0.0)), to=x.dtype)
