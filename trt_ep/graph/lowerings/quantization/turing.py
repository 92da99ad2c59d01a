"""Products of real int8 tensors for sm75, which refuses a float32 product even between int8 pairs."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.lowerings.quantization.carriers import SELECTING
from trt_ep.graph.lowerings.quantization.tensors import FLOAT, INT8, rules
from trt_ep.graph.lowerings.quantization.weights import is_for_turing
from trt_ep.graph.lowerings.single_precision import in_fp32
from trt_ep.graph.nodes import attribute, constant, made_by
from trt_ep.graph.rewrite import Results, Writer
from trt_ep.spec.dtypes import Array

_HALF = ir.DataType.FLOAT16
# Operands of at most one half are exact in float16, and their sums stay in its range.
_UNIT = 2.0**-8


@rules.on("MatMul", "Gemm")
def _between_pairs(op: Writer, node: ir.Node) -> Results:
    operands = [value for value in node.inputs if value is not None]
    if not _needs_fp16(op, node, operands[:2]):
        return None
    settings = {name: each.value for name, each in node.attributes.items()}
    return matrix_product(op, node, node.op_type, *operands, **settings)


def matrix_product(op: Writer, node: ir.Node, kind: str, *operands: ir.Value, **settings: Any) -> ir.Value:
    """Writes a MatMul or a Gemm for `node`. Where sm75 needs it, the product is in float16 and its scales follow it."""
    left, right, *bias = operands
    if not _needs_fp16(op, node, [left, right]):
        return op.node(kind, operands, settings).outputs[0]
    alpha = np.float32(settings.pop("alpha", 1))
    beta = settings.pop("beta", 1.0)
    left, left_factor = _unscaled(op, left, None)
    right, right_factor = _unscaled(op, right, -2 if settings.get("transB") else -1)
    product = op.node(kind, [left, right], settings)
    NodeContext(product).is_converted = True
    result = in_fp32(op.Mul(op.Cast(product.outputs[0], to=FLOAT), alpha * left_factor * right_factor))
    return op.Add(result, op.Mul(bias[0], beta)) if bias else result


def _needs_fp16(op: Writer, node: ir.Node, operands: list[ir.Value]) -> bool:
    """Returns whether the product must be converted here, since the fp16 pass skips dequantized activations."""
    if not is_for_turing(op) or not NodeContext(node).wants_fp16 or operands[0].dtype != FLOAT:
        return False
    return any(map(_is_dequantized_activation, operands))


def _is_dequantized_activation(value: ir.Value | None) -> bool:
    moved = made_by(value, "Pad", *SELECTING)
    if moved is not None:
        return any(map(_is_dequantized_activation, moved.inputs))
    source = made_by(value, "DequantizeLinear")
    return source is not None and source.inputs[0] is not None and source.inputs[0].const_value is None


def _unscaled(op: Writer, value: ir.Value, columns: int | None) -> tuple[ir.Value, Array]:
    """Returns an operand in float16, and the factor that the product then lacks, which may vary along `columns`."""
    source = made_by(value, "DequantizeLinear")
    if source is not None:
        integers = source.inputs[0]
        scale = constant(source.inputs[1])
        assert integers is not None
        rank = len(integers.shape or ())
        by_column = columns is not None and rank > 1 and attribute(source, "axis", 1) in (columns, rank + columns)
        if integers.dtype == INT8 and scale is not None and (scale.size == 1 or (scale.ndim == 1 and by_column)):
            return op.DequantizeLinear(integers, op.constant(_UNIT, _HALF)), np.squeeze(
                scale.astype(np.float32)
            ) / _UNIT
    return op.Cast(value, to=_HALF), np.ones((), np.float32)
