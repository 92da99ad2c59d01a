"""Matrix products and convolutions of integers.

Symmetric operands get TensorRT's int8 kernels. The others are multiplied as whole numbers in float32, which gives ONNX
Runtime's sums to the bit while they are below 2**24, and are then scaled in the order in which it scales them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.lowerings.quantization.grid import (
    IN_FLOAT,
    Grid,
    along,
    dequantize,
    grid_of,
    quantize,
    result_grid,
    rounded,
)
from trt_ep.graph.lowerings.quantization.layout import channels_first, channels_last
from trt_ep.graph.lowerings.quantization.matrices import matrix_of, product
from trt_ep.graph.lowerings.quantization.pairs import quantize_dynamically
from trt_ep.graph.lowerings.quantization.tensors import (
    FLOAT,
    Levels,
    as_integers,
    combine,
    less,
    number,
    rank_of,
    rules,
)
from trt_ep.graph.lowerings.quantization.turing import matrix_product
from trt_ep.graph.lowerings.quantization.weights import dequantized, weight_of
from trt_ep.graph.lowerings.single_precision import in_fp32
from trt_ep.graph.nodes import attribute, operands
from trt_ep.graph.rewrite import Results, Unsupported, Writer
from trt_ep.graph.types import static_sizes

_INT32 = ir.DataType.INT32
_EXACT_SUM = 2**24
_ONE = np.ones((), np.float32)

Multiply = Callable[..., ir.Value]
"""Writes the float operator, given two operands and perhaps a bias."""


class _Operand(NamedTuple):
    value: ir.Value
    grid: Grid


@rules.on("QLinearMatMul")
def _qlinear_matmul(op: Writer, node: ir.Node) -> Results:
    a = _activation(op, *node.inputs[:3])
    b = _operand(op, *node.inputs[3:6])
    return _scaled(op, node, _matmul(op, node), a, b, None, result_grid(op, node, 6))


@rules.on("QLinearConv", "com.microsoft.QLinearConv")
def _qlinear_conv(op: Writer, node: ir.Node) -> Results:
    x = _activation(op, *node.inputs[:3])
    w = _operand(op, *node.inputs[3:6], axis=0)
    result = result_grid(op, node, 6)
    rank = _rank(w.value)
    channels = -1 if attribute(node, "channels_last") else 1 - rank
    return _scaled(op, node, _convolution(op, node, rank), x, w, operands(node, 9)[8], result, channels)


@rules.on("com.microsoft.QGemm")
def _qgemm(op: Writer, node: ir.Node) -> Results:
    bias, scale, zero = operands(node, 9)[6:]
    flips = {name: attribute(node, name, 0) for name in ("transA", "transB")}
    a = _activation(op, *node.inputs[:3])
    b = _operand(op, *node.inputs[3:6], axis=0 if flips["transB"] else 1)
    result = None if zero is None else grid_of(op, zero.dtype, scale, zero)
    return _scaled(op, node, partial(matrix_product, op, node, "Gemm", **flips), a, b, bias, result)


@rules.on("MatMulInteger", "ConvInteger")
def _integer_product(op: Writer, node: ir.Node) -> Results:
    left, right, left_zero, right_zero = operands(node, 4)
    is_conv = node.op_type == "ConvInteger"
    (result,) = node.outputs
    a = _activation(op, left, None, left_zero)
    b = _operand(op, right, None, right_zero, axis=0 if is_conv else -1)
    multiply = _convolution(op, node, _rank(b.value)) if is_conv else _matmul(op, node)
    if not result.is_graph_output() and all(_becomes_float(reader) for reader in result.consumers()):
        return as_integers(op, Levels(op.Round(_sums(op, node, multiply, a, b))), _INT32)
    sizes = static_sizes(b.value) or [None, None]
    depth = math.prod(size or math.inf for size in (sizes[1:] if is_conv else sizes[-2:][:1]))
    NodeContext(node).wants_fp16 = False  # A result that stays in integers must be exact.
    if depth * 255 * 255 <= _EXACT_SUM:
        return op.Cast(op.Round(_sums(op, node, multiply, a, b)), to=_INT32)
    if depth * 255 * 16 > _EXACT_SUM:
        raise Unsupported("TensorRT has no product in int32, and float32 may not hold these sums exactly")
    op.notes.append(IN_FLOAT)
    whole = _whole(op, a)
    sixteens = op.Round(op.Div(whole, 16))
    parts = (sixteens, op.Sub(whole, op.Mul(sixteens, 16)))
    high, low = (op.Cast(op.Round(_times(op, node, multiply, part, b)), to=_INT32) for part in parts)
    return op.Add(op.Mul(high, 16), low)


@rules.on("com.microsoft.MatMulIntegerToFloat", "com.microsoft.DynamicQuantizeMatMul")
def _matmul_to_float(op: Writer, node: ir.Node) -> Results:
    if node.op_type == "DynamicQuantizeMatMul":
        x, right, right_scale, right_zero, bias = operands(node, 5)
        assert x is not None
        left, grid = quantize_dynamically(op, x)
        a = _Operand(left, grid)
        scale = grid.scale
    else:
        x, right, left_scale, right_scale, left_zero, right_zero, bias = operands(node, 7)
        a = _activation(op, x, None, left_zero)
        scale = number(op, left_scale)
    sums = _sums(op, node, _matmul(op, node), a, _operand(op, right, None, right_zero))
    result = op.Mul(sums, combine(op, "Mul", scale, number(op, right_scale)))
    return op.cast(result if bias is None else op.Add(result, op.cast(bias, FLOAT)), node.outputs[0].dtype)


def _scaled(
    op: Writer,
    node: ir.Node,
    multiply: Multiply,
    a: _Operand,
    b: _Operand,
    bias: ir.Value | None,
    result: Grid | None,
    channels: int = -1,
) -> ir.Value:
    """Returns the product with its int32 bias, on the grid `result` or as floats.

    `channels` is an axis of the product.
    """
    alpha = np.asarray(attribute(node, "alpha", 1), np.float32)
    scale = combine(op, "Mul", combine(op, "Mul", alpha, a.grid.scale), b.grid.scale)
    if a.grid.is_int8 and b.grid.is_int8 and alpha == 1:
        added = [] if bias is None else [op.Mul(less(op, bias), scale)]
        floats = multiply(dequantize(op, *a), dequantize(op, *b), *added)
        return floats if result is None else quantize(op, floats, result)
    sums = _sums(op, node, multiply, a, b)
    if bias is not None:
        sums = op.Add(sums, along(op, less(op, bias), channels, sums))
    if result is None:
        return op.Mul(sums, scale)
    return rounded(op, op.Mul(sums, along(op, combine(op, "Div", scale, result.scale), channels, sums)), result)


def _sums(op: Writer, node: ir.Node, multiply: Multiply, a: _Operand, b: _Operand) -> ir.Value:
    """Returns the product of the integers less their zero points, in float32."""
    if a.grid.is_int8 and b.grid.is_int8:
        return multiply(*(dequantize(op, value, grid._replace(scale=_ONE)) for value, grid in (a, b)))
    op.notes.append(IN_FLOAT)
    if not NodeContext(node).wants_fp16:
        return _times(op, node, multiply, _whole(op, a), b)
    # Operands of at most 1 are still exact in float16, and their sums stay in its range.
    return in_fp32(op.Mul(_times(op, node, multiply, _whole(op, a, 2**-8), b, 2**-8), 2**16))


def _times(op: Writer, node: ir.Node, multiply: Multiply, left: ir.Value, b: _Operand, unit: float = 1) -> ir.Value:
    """Returns the product of floats with `_whole(op, b, unit)`. A constant matrix is not expanded for it."""
    weight = weight_of(b.value)
    zero = b.grid.zero
    is_matrix = weight is not None and len(weight.shape) == 2 and 0 not in weight.shape
    if weight is None or not is_matrix or isinstance(zero, ir.Value) or zero.ndim > 1:
        return multiply(left, _whole(op, b, unit))
    matrix = matrix_of(weight, np.asarray(unit, np.float32), zero, b.grid.axis)
    if attribute(node, "transB"):
        matrix = matrix.transposed()
    if attribute(node, "transA"):
        left = op.Transpose(left, perm=[1, 0])
    return product(op, left, matrix)


def _whole(op: Writer, operand: _Operand, unit: float = 1) -> ir.Value:
    """Returns the integers less their zero point, times `unit`."""
    value, (_, _, zero, axis) = operand
    if (weight := weight_of(value)) and not isinstance(zero, ir.Value) and zero.ndim < 2:
        return dequantized(op, weight, _ONE * np.float32(unit), zero, axis % len(weight.shape))
    result = less(op, value, along(op, zero, axis, value))
    return result if unit == 1 else op.Mul(result, unit)


def _matmul(op: Writer, node: ir.Node) -> Multiply:
    return partial(matrix_product, op, node, "MatMul")


def _convolution(op: Writer, node: ir.Node, rank: int) -> Multiply:
    settings = {name: each.value for name, each in node.attributes.items() if name != "channels_last"}
    return lambda x, *rest: channels_last(op, node, op.Conv(channels_first(op, node, x, rank), *rest, **settings), rank)


def _operand(op: Writer, *inputs: ir.Value | None, axis: int = -1) -> _Operand:
    value, scale, zero = inputs
    assert value is not None
    return _Operand(value, grid_of(op, value.dtype, scale, zero, axis))


def _activation(op: Writer, *inputs: ir.Value | None) -> _Operand:
    operand = _operand(op, *inputs)
    if rank_of(operand.grid.scale) or rank_of(operand.grid.zero):
        raise Unsupported("its first operand has more than one scale or zero point")
    return operand


def _rank(weights: ir.Value) -> int:
    if weights.shape is None:
        raise Unsupported("the rank of its weights is unknown")
    return len(weights.shape)


def _becomes_float(reader: ir.Node) -> bool:
    return reader.op_type == "DequantizeLinear" or (reader.op_type == "Cast" and attribute(reader, "to") == FLOAT)
