"""Float arithmetic can give -0.0 where the operator that it stands for gives 0.0. A division turns that into -inf."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import bodies, op_of
from trt_ep.graph.rewrite import Writer

_IGNORING_THE_SIGN = {"QuantizeLinear", "com.microsoft.QuantizeLinear", "MatMul", "Gemm", "Conv", "Softmax", "Shape"}
_DIVIDING = {"Div", "Reciprocal", "Pow"}


def with_positive_zeros(op: Writer, x: ir.Value) -> ir.Value:
    """Returns `x + 0.0`, in a form that no optimizer simplifies to `x`."""
    return op.Where(op.Equal(x, 0), 0, x)


def sign_may_show(value: ir.Value) -> bool:
    """Returns whether the sign of a zero in this value may reach a result. The answer errs towards True."""
    if value.is_graph_output():
        return True
    for reader in value.consumers():
        if op_of(reader) in _IGNORING_THE_SIGN:
            continue
        if op_of(reader) in _DIVIDING or any(bodies(reader)) or not all(map(_is_read_without_sign, reader.outputs)):
            return True
    return False


def _is_read_without_sign(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(op_of(reader) in _IGNORING_THE_SIGN for reader in value.consumers())
