"""ONNX Runtime's convolutions and matrix products with an activation or a transposition built in, as their parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trt_ep.graph.contrib_shapes import CONV_ATTRIBUTES, GEMM_ATTRIBUTES, matmul_axes
from trt_ep.graph.lowerings.heads import rank_of
from trt_ep.graph.nodes import attribute, operands, required
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer

rules = Rules()

# The standard activations, each with its attributes in the order of FusedConv's activation_params.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@rules.on("com.microsoft.FusedConv")
def _fused_conv(op: Writer, node: ir.Node) -> Results:
    *inputs, addend = operands(node, 4)
    result = op.Conv(*inputs, **_attributes(node, CONV_ATTRIBUTES))
    if addend is not None:
        result = op.Add(result, addend)
    kind, parameters = attribute(node, "activation"), attribute(node, "activation_params", ())
    if kind == "Clip":  # The optimizer writes float32's extremes for a bound that the model left out.
        largest = np.finfo(np.float16 if result.dtype == ir.DataType.FLOAT16 else np.float32).max
        return op.Clip(result, *(bound if abs(bound) < float(largest) else None for bound in parameters))
    return _activate(op, result, kind, dict(zip(_ACTIVATIONS.get(kind, ()), parameters, strict=False)))


@rules.on("com.microsoft.NhwcConv")
def _channels_last_conv(op: Writer, node: ir.Node) -> Results:
    x, weights = required(node, 2)
    rank = rank_of(weights, "weights")
    x, weights = (_transposed(op, each, [0, rank - 1, *range(1, rank - 1)]) for each in (x, weights))
    result = op.Conv(x, weights, operands(node, 3)[2], **_attributes(node, CONV_ATTRIBUTES))
    return op.Transpose(result, perm=[0, *range(2, rank), 1])


@rules.on("com.microsoft.FusedGemm")
def _fused_gemm(op: Writer, node: ir.Node) -> Results:
    result, kind = op.Gemm(*node.inputs, **_attributes(node, GEMM_ATTRIBUTES)), attribute(node, "activation")
    given = {name: attribute(node, f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    if kind in ("ScaledTanh", "ParametricSoftplus"):  # ONNX has dropped these two.
        inner = op.Mul(result, given["beta"])
        return op.Mul(op.Tanh(inner) if kind == "ScaledTanh" else op.Softplus(inner), given["alpha"])
    return _activate(op, result, kind, {name: given[name] for name in _ACTIVATIONS.get(kind, ())})


@rules.on("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(op: Writer, node: ir.Node) -> Results:
    left, right = (
        _transposed(op, value, matmul_axes(node, side, rank_of(value, f"input {side}")))
        if attribute(node, f"trans{side}") or attribute(node, f"transBatch{side}")
        else value
        for value, side in zip(required(node, 2), "AB", strict=True)
    )
    alpha = attribute(node, "alpha", 1.0)
    if abs(alpha) < 1 and left.const_value is None:  # Scaling down afterwards would be too late for float16.
        return op.MatMul(op.Mul(left, alpha), right)
    return op.MatMul(left, right) if alpha == 1 else op.Mul(op.MatMul(left, right), alpha)


@rules.on("com.microsoft.GemmFastGelu")
def _gemm_fast_gelu(op: Writer, node: ir.Node) -> Results:
    product, bias = op.MatMul(*required(node, 2)), operands(node, 3)[2]
    return op.Gelu(op.Add(product, bias) if bias else product, approximate="tanh")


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
