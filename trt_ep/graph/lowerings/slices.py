"""Gives a Slice its default axes. Without them TensorRT expects a start for every dimension."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.heads import fixed_size
from trt_ep.graph.nodes import operands
from trt_ep.graph.rewrite import OPSET, Results, Rules, Writer

rules = Rules()


@rules.on("Slice")
def _with_leading_axes(op: Writer, node: ir.Node) -> Results:
    data, starts, ends, axes, steps = operands(node, 5)
    count = fixed_size(starts, 0) or fixed_size(ends, 0)
    if data is None or axes is not None or count is None:
        return None
    if data.shape is not None and len(data.shape) == count:
        return None
    # The node keeps its version, so that the model's other nodes need not be raised to a newer opset.
    return op.node("Slice", [data, starts, ends, np.arange(count), steps], {}, version=node.version or OPSET).outputs
