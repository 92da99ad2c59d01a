"""ONNX Runtime's QLinear operators, other than products.

On symmetric int8 each is its float operator between pairs. Otherwise it follows the arithmetic of the x86 kernel, since
a coarse model magnifies a single rounding that goes the other way.
"""

from __future__ import annotations

import math
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.quantization.grid import Grid, dequantize, grid_of, quantize, result_grid, rounded
from trt_ep.graph.lowerings.quantization.layout import channels_first, channels_last
from trt_ep.graph.lowerings.quantization.tensors import FLOAT, combine, less, rules
from trt_ep.graph.nodes import attribute, operands
from trt_ep.graph.rewrite import OPSET, Results, Unsupported, Writer
from trt_ep.graph.types import static_sizes
from trt_ep.spec.dtypes import Array


@rules.on("com.microsoft.QLinearAdd")
def _add(op: Writer, node: ir.Node) -> Results:
    a, a_grid = _read(op, node, 0)
    b, b_grid = _read(op, node, 3)
    result = result_grid(op, node, 6)
    grids = (a_grid, b_grid, result)
    known = [each for grid in grids for each in (grid.scale, grid.zero) if not isinstance(each, ir.Value)]
    if all(grid.is_int8 for grid in grids) or len(known) < 6:
        return quantize(op, op.Add(dequantize(op, a, a_grid), dequantize(op, b, b_grid)), result)
    if _is_repeated_first(a, b):
        a, b, known = b, a, [*known[2:4], *known[:2], *known[4:]]
    a_scale, a_zero, b_scale, b_zero, scale, zero = known
    a_ratio = a_scale / scale
    b_ratio = b_scale / scale
    fixed = zero - np.float32(np.float64(a_ratio) * a_zero + b_ratio * b_zero)
    # Multiples of this step add exactly, up to the largest sum that there can be.
    step = 2.0 ** (math.frexp(256 * (abs(float(a_ratio)) + abs(float(b_ratio))) + abs(float(fixed)) + 1)[1] - 23)
    inner = _multiply_add(op, less(op, b), b_ratio, step, *_parts(fixed, step))
    coarse = op.Round(inner)
    total = _multiply_add(op, less(op, a), a_ratio, step, coarse, op.Sub(inner, coarse))
    return rounded(op, total, result, has_zero=True)


@rules.on("com.microsoft.QLinearMul")
def _mul(op: Writer, node: ir.Node) -> Results:
    a, a_grid = _read(op, node, 0)
    b, b_grid = _read(op, node, 3)
    result = result_grid(op, node, 6)
    if a_grid.is_int8 and b_grid.is_int8 and result.is_int8:
        return quantize(op, op.Mul(dequantize(op, a, a_grid), dequantize(op, b, b_grid)), result)
    ratio = combine(op, "Div", combine(op, "Mul", a_grid.scale, b_grid.scale), result.scale)
    product = op.Mul(less(op, a, a_grid.zero), less(op, b, b_grid.zero))
    return rounded(op, op.Add(op.Mul(product, ratio), result.zero), result, has_zero=True)


@rules.on("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu")
def _activation(op: Writer, node: ir.Node) -> Results:
    x = dequantize(op, *_read(op, node, 0))
    y = op.Sigmoid(x) if node.op_type == "QLinearSigmoid" else op.LeakyRelu(x, alpha=attribute(node, "alpha", 0.01))
    return quantize(op, y, result_grid(op, node, 3))


@rules.on("com.microsoft.QLinearConcat")
def _concat(op: Writer, node: ir.Node) -> Results:
    parts = (dequantize(op, *_read(op, node, at)) for at in range(2, len(node.inputs), 3))
    return quantize(op, op.Concat(*parts, axis=attribute(node, "axis")), result_grid(op, node, 0))


@rules.on("com.microsoft.QLinearWhere")
def _where(op: Writer, node: ir.Node) -> Results:
    choices = (dequantize(op, *_read(op, node, at)) for at in (1, 4))
    return quantize(op, op.Where(node.inputs[0], *choices), result_grid(op, node, 7))


@rules.on("com.microsoft.QLinearSoftmax")
def _softmax(op: Writer, node: ir.Node) -> Results:
    """Follows ONNX Runtime's kernel, which takes a whole number for the reciprocal of the result's scale."""
    x = dequantize(op, *_read(op, node, 0))
    result = result_grid(op, node, 3)
    version = 11 if attribute(node, "opset") < 13 else OPSET
    shares = op.node("Softmax", [x], {"axis": attribute(node, "axis", -1)}, version=version).outputs[0]
    steps = op.Floor(combine(op, "Div", np.ones((), np.float32), result.scale))
    return rounded(op, op.Mul(shares, steps), result)


@rules.on("com.microsoft.QLinearGlobalAveragePool")
def _global_average_pool(op: Writer, node: ir.Node) -> Results:
    x, grid = _read(op, node, 0)
    result = result_grid(op, node, 3)
    if x.shape is None:
        raise Unsupported("the rank of its input is unknown")
    rank = len(x.shape)
    if grid.is_int8 and result.is_int8:
        means = op.GlobalAveragePool(channels_first(op, node, dequantize(op, x, grid), rank))
        return quantize(op, channels_last(op, node, means, rank), result)
    axes = _spatial_axes(node, rank)
    whole = less(op, x, grid.zero)
    count = op.Cast(op.ReduceProd(op.Shape(whole, start=axes[0], end=axes[-1] + 1), keepdims=0), to=FLOAT)
    return rounded(op, op.Mul(op.ReduceSum(whole, axes), op.Div(grid.scale, op.Mul(result.scale, count))), result)


@rules.on("com.microsoft.QLinearAveragePool")
def _average_pool(op: Writer, node: ir.Node) -> Results:
    settings = {name: each.value for name, each in node.attributes.items() if name != "channels_last"}
    x, grid = _read(op, node, 0)
    result = result_grid(op, node, 3)
    kernel = list(settings["kernel_shape"])
    rank = len(kernel) + 2
    pads = list(settings.get("pads", [0] * 2 * len(kernel)))
    is_explicit = settings.get("auto_pad", "NOTSET") == "NOTSET"
    sizes = static_sizes(x)
    if sizes and [sizes[axis] for axis in _spatial_axes(node, rank)] == kernel and is_explicit and not any(pads):
        return _global_average_pool(op, node)
    if settings.get("ceil_mode") and settings.get("count_include_pad"):
        # Unlike AveragePool, the kernel also counts what a last window has beyond the padding.
        strides = settings.get("strides", [1] * len(kernel))
        after = [pad + stride - 1 for pad, stride in zip(pads[len(kernel) :], strides, strict=True)]
        if not is_explicit or any(pad >= width for pad, width in zip(after, kernel, strict=True)):
            raise Unsupported("with ceil_mode and count_include_pad, its last window has no equal in AveragePool")
        settings |= {"ceil_mode": 0, "pads": [*pads[: len(kernel)], *after]}
    means = op.AveragePool(channels_first(op, node, dequantize(op, x, grid), rank), **settings)
    means = channels_last(op, node, means, rank)
    if result.is_int8:
        return quantize(op, means, result)
    return rounded(op, op.Add(op.Div(means, result.scale), result.zero), result, has_zero=True)


def _read(op: Writer, node: ir.Node, at: int) -> tuple[ir.Value, Grid]:
    """Reads an input, with the scale and zero point that follow it."""
    value, scale, zero = operands(node, at + 3)[at:]
    assert value is not None
    return value, grid_of(op, value.dtype, scale, zero)


def _spatial_axes(node: ir.Node, rank: int) -> list[int]:
    return list(range(1, rank - 1) if attribute(node, "channels_last") else range(2, rank))


def _is_repeated_first(a: ir.Value, b: ir.Value) -> bool:
    """Returns whether `a` is constant along the innermost axis of the sum. The kernel then swaps its operands."""
    shapes = (static_sizes(a), static_sizes(b))
    if shapes[0] is None or shapes[1] is None:
        return shapes[0] is not None and set(shapes[0]) <= {1}
    pairs = zip_longest(shapes[0][::-1], shapes[1][::-1], fillvalue=1)
    return next((left == 1 for left, right in pairs if (left, right) != (1, 1)), True)


def _parts(value: Array, step: float) -> tuple[Array, Array]:
    coarse = np.float32(np.rint(np.float64(value) / step) * step)
    return np.asarray(coarse), np.asarray(value - coarse)


def _multiply_add(
    op: Writer, whole: ir.Value, ratio: Array, step: float, coarse: ir.Value | Array, fine: ir.Value | Array
) -> ir.Value:
    """Returns `whole * ratio + coarse + fine`, rounded once like a fused multiply-add. Coarse terms add exactly."""
    coarse_ratio, fine_ratio = _parts(ratio, step)
    return op.Add(op.Add(op.Mul(whole, coarse_ratio), coarse), op.Add(op.Mul(whole, fine_ratio), fine))
