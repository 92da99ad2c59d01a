"""The passes between a partition's own nodes and what TensorRT gets, in order. A new rewrite is one line here."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from trt_ep.graph.lowerings import add_zeros, quantization
from trt_ep.graph.passes import fold, half, opset

PASSES: tuple[Callable[[ir.Model], None], ...] = (
    add_zeros.rules,
    quantization.weight_only_rules,
    quantization.int8_rules,
    fold.fold_constants,
    opset.raise_opset,
    half.to_half,
)
