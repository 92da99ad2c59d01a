"""The `channels_last` attribute of ONNX Runtime's quantized convolution and pooling."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import attribute
from trt_ep.graph.rewrite import Writer


def channels_first(op: Writer, node: ir.Node, x: ir.Value, rank: int) -> ir.Value:
    """Transposes from the node's layout to ONNX's."""
    return op.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)]) if attribute(node, "channels_last") else x


def channels_last(op: Writer, node: ir.Node, x: ir.Value, rank: int) -> ir.Value:
    """Transposes from ONNX's layout to the node's."""
    return op.Transpose(x, perm=[0, *range(2, rank), 1]) if attribute(node, "channels_last") else x
