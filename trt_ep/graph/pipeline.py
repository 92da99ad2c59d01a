"""The passes between a partition's own nodes and what TensorRT gets, in order. A new rewrite is one line here."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from trt_ep.graph.lowerings import add_zeros
from trt_ep.graph.lowerings.quantization import weight_only
from trt_ep.graph.passes import fold, half, opset

PASSES: tuple[Callable[[ir.Model], None], ...] = (
    add_zeros.rules,
    weight_only.rules,
    fold.fold_constants,
    opset.raise_opset,
    half.to_half,
)
