"""ONNX Runtime's convolutions and matrix products with an activation or a transposition built in, as their parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.activations import biased_gelu
from trt_ep.graph.lowerings.heads import rank_of
from trt_ep.graph.lowerings.single_precision import spare_bfloat16, widened
from trt_ep.graph.nodes import attribute, operands, required
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer
from trt_ep.graph.shapes.contrib import CONV_ATTRIBUTES, GEMM_ATTRIBUTES, matmul_axes

rules = Rules()

# The standard activations, each with its attributes in the order of FusedConv's activation_params.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
# These give the same for a product that has overflowed 16 bits as for the product itself. The others need float32.
_SATURATING = (None, "", "Relu", "Clip", "Tanh", "Sigmoid", "Softplus", "Elu", "ThresholdedRelu")
# Scaling an operand by more than this, either way, takes ordinary values out of float16's normal range.
_MILD_FACTOR = 32


@rules.on("com.microsoft.FusedConv")
def _fused_conv(op: Writer, node: ir.Node) -> Results:
    *inputs, addend = operands(node, 4)
    dtype = required(node, 1)[0].dtype
    assert dtype is not None
    kind = attribute(node, "activation")
    parameters = attribute(node, "activation_params", ())
    if addend is not None or kind not in _SATURATING:
        inputs = _all_widened(op, inputs)
    result = op.Conv(*inputs, **_attributes(node, CONV_ATTRIBUTES))
    if addend is not None:
        result = op.Add(result, widened(op, addend))
    if kind == "Clip":  # The optimizer writes float32's extremes for a bound that the model left out.
        largest = float(dtype.max)
        low = parameters[0] if parameters[0] > -largest else -math.inf
        high = parameters[1] if parameters[1] < largest else math.inf
        result = op.Clip(result, low, high)
    else:
        result = _activate(op, result, kind, dict(zip(_ACTIVATIONS.get(kind, ()), parameters, strict=False)))
    return op.cast(result, dtype)


@rules.on("com.microsoft.NhwcConv")
def _channels_last_conv(op: Writer, node: ir.Node) -> Results:
    x, weights = required(node, 2)
    rank = rank_of(weights, "weights")
    x, weights = (_transposed(op, each, [0, rank - 1, *range(1, rank - 1)]) for each in (x, weights))
    result = op.Conv(x, weights, operands(node, 3)[2], **_attributes(node, CONV_ATTRIBUTES))
    return op.Transpose(result, perm=[0, *range(2, rank), 1])


@rules.on("com.microsoft.FusedGemm")
def _fused_gemm(op: Writer, node: ir.Node) -> Results:
    kind = attribute(node, "activation")
    inputs = list(node.inputs) if kind in _SATURATING else _all_widened(op, node.inputs)
    result = op.Gemm(*inputs, **_attributes(node, GEMM_ATTRIBUTES))
    given = {name: attribute(node, f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    if kind in ("ScaledTanh", "ParametricSoftplus"):  # ONNX has dropped these two.
        inner = op.Mul(result, given["beta"])
        result = op.Mul(op.Tanh(inner) if kind == "ScaledTanh" else op.Softplus(inner), given["alpha"])
    else:
        result = _activate(op, result, kind, {name: given[name] for name in _ACTIVATIONS.get(kind, ())})
    return op.cast(result, required(node, 1)[0].dtype)


@rules.on("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(op: Writer, node: ir.Node) -> Results:
    spare_bfloat16(node)
    left, right = (
        _transposed(op, value, matmul_axes(node, side, rank_of(value, f"input {side}")))
        if attribute(node, f"trans{side}") or attribute(node, f"transBatch{side}")
        else value
        for value, side in zip(required(node, 2), "AB", strict=True)
    )
    alpha = attribute(node, "alpha", 1.0)
    if alpha == 1:
        return op.MatMul(left, right)
    if not 1 / _MILD_FACTOR <= abs(alpha) <= _MILD_FACTOR:
        return op.cast(op.Mul(op.MatMul(widened(op, left), widened(op, right)), alpha), left.dtype)
    if abs(alpha) > 1:
        return op.Mul(op.MatMul(left, right), alpha)
    # Scaling down afterwards would be too late for float16. Scaling a constant would copy it.
    if left.const_value is None:
        return op.MatMul(op.Mul(left, alpha), right)
    return op.MatMul(left, op.Mul(right, alpha))


@rules.on("com.microsoft.GemmFastGelu")
def _gemm_fast_gelu(op: Writer, node: ir.Node) -> Results:
    return biased_gelu(op, op.MatMul(*required(node, 2)), operands(node, 3)[2], "tanh")


def _all_widened(op: Writer, values: Sequence[ir.Value | None]) -> list[ir.Value | None]:
    return [None if value is None else widened(op, value) for value in values]


def _attributes(node: ir.Node, names: Sequence[str]) -> dict[str, Any]:
    return {name: attribute(node, name) for name in names}


def _activate(op: Writer, x: ir.Value, kind: str | None, parameters: dict[str, Any]) -> ir.Value:
    if not kind:
        return x
    if kind not in _ACTIVATIONS:
        raise Unsupported(f"its activation, {kind}, is unknown")
    return op.node(kind, [x], parameters).outputs[0]


def _transposed(op: Writer, value: ir.Value, axes: list[int]) -> ir.Value:
    if axes == sorted(axes):
        return value
    if (tensor := value.const_value) is None:
        return op.Transpose(value, perm=axes)
    shape = [tensor.shape.numpy()[axis] for axis in axes]
    return op.lazy(lambda: ir.Tensor(np.ascontiguousarray(tensor.numpy().transpose(axes))), tensor.dtype, shape)
