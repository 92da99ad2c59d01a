"""QuantizeLinear and DequantizeLinear in the forms that TensorRT lacks, and DynamicQuantizeLinear."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.quantization import weight_only
from trt_ep.graph.lowerings.quantization.grid import Grid, along, dequantize, grid_of, quantize
from trt_ep.graph.lowerings.quantization.tensors import (
    FLOAT,
    INT8,
    UINT8,
    Levels,
    Number,
    as_integers,
    has_axes,
    levels_of,
    rank_of,
    recorded,
    rules,
)
from trt_ep.graph.lowerings.quantization.weights import as_offered, dequantized, takes_scale, type_in_plan, weight_of
from trt_ep.graph.lowerings.signed_zeros import sign_may_show, with_positive_zeros
from trt_ep.graph.nodes import attribute, constant, operands, required
from trt_ep.graph.rewrite import Results, Writer
from trt_ep.spec.dtypes import Array


@weight_only.rules.on("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_constant(op: Writer, node: ir.Node) -> Results:
    """Quantizes a constant now, so that the rule for the product that follows finds a constant of integers."""
    x = node.inputs[0]
    if x is None or any(value is not None and value.const_value is None for value in node.inputs):
        return None
    grid = _grid_made_by(op, node)
    return None if grid is None else _quantized_weight(op, x, grid, attribute(node, "block_size", 0))


@rules.on("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_linear(op: Writer, node: ir.Node) -> Results:
    x, scale = required(node, 2)
    grid = _grid_made_by(op, node)
    if grid is None:
        return None
    block = attribute(node, "block_size", 0)
    if grid.is_int8 and grid.dtype == INT8 and has_axes(x) and not (node.domain or block) and x.dtype == scale.dtype:
        return None
    return quantize(op, x if x.dtype == scale.dtype else op.cast(x, FLOAT), _unblocked(op, grid, block, x))


@rules.on("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize_linear(op: Writer, node: ir.Node) -> Results:
    x, scale, zero = operands(node, 3)
    if x is None or scale is None or x.dtype is None or scale.dtype is None or not x.dtype.is_integer():
        return None
    dtype = ir.DataType(attribute(node, "output_dtype") or scale.dtype)
    computed_in = dtype if dtype == scale.dtype else FLOAT
    axis = attribute(node, "axis", 1)
    block = attribute(node, "block_size", 0)
    is_plain = not node.domain and dtype == scale.dtype
    weight = weight_of(x)
    scales = constant(scale)
    zeros = np.asarray(0) if zero is None else constant(zero)
    if weight and scales is not None and zeros is not None:
        axis = axis % max(len(weight.shape), 1)
        weight = as_offered(op, node, weight)
        is_signed = x.dtype == type_in_plan(op, weight) and not zeros.astype(np.float32).any()
        if is_plain and is_signed and takes_scale(op, weight, scales, axis, block):
            return None
        if block:
            return op.cast(dequantized(op, weight, scales.astype(computed_in.numpy()), zeros, axis, block), dtype)
    grid = grid_of(op, x.dtype, scale, zero, axis)
    if is_plain and grid.is_int8 and x.dtype == INT8 and has_axes(x) and not (block or weight):
        return None
    levels = recorded(x)
    is_pair = grid.is_int8 and has_axes(x) and not block
    if levels is not None and not is_pair and sign_may_show(node.outputs[0]):
        # Round gives -0.0, which integers lack. Mending it after every pair would double the time of a build.
        x = as_integers(op, Levels(with_positive_zeros(op, levels.floats), levels.zero), x.dtype)
    return op.cast(dequantize(op, x, _unblocked(op, grid, block, x), computed_in), dtype)


@rules.on("DynamicQuantizeLinear")
def _dynamic_quantize_linear(op: Writer, node: ir.Node) -> Results:
    assert node.inputs[0] is not None
    result, grid = quantize_dynamically(op, node.inputs[0])
    assert isinstance(grid.scale, ir.Value)
    assert isinstance(grid.zero, ir.Value)
    return [result, grid.scale, as_integers(op, Levels(grid.zero), UINT8)]


def quantize_dynamically(op: Writer, x: ir.Value) -> tuple[ir.Value, Grid]:
    """Quantizes to uint8, over the range of the tensor's own values and zero."""
    least = op.Min(op.ReduceMin(x, keepdims=0), 0)
    greatest = op.Max(op.ReduceMax(x, keepdims=0), 0)
    scale = op.Where(op.Equal(least, greatest), 1, op.Div(op.Sub(greatest, least), 255))
    grid = Grid(UINT8, scale, op.Round(op.Clip(op.Neg(op.Div(least, scale)), 0, 255)))
    return quantize(op, x, grid), grid


def _grid_made_by(op: Writer, node: ir.Node) -> Grid | None:
    """Returns the grid of a QuantizeLinear's result, or None if that is not of integers."""
    scale, zero = operands(node, 3)[1:]
    dtype = zero.dtype if zero else ir.DataType(attribute(node, "output_dtype") or UINT8)
    if dtype is None or not dtype.is_integer():
        return None
    return grid_of(op, dtype, scale, zero, attribute(node, "axis", 1))


def _quantized_weight(op: Writer, x: ir.Value, grid: Grid, block: int) -> ir.Value:
    """Handles a float weight behind a QuantizeLinear, which is how training with quantization leaves it."""
    tensor = x.const_value
    assert tensor is not None

    def spread(factor: Number) -> Array:
        assert not isinstance(factor, ir.Value)
        if block and factor.ndim:
            return np.take(factor, np.arange(tensor.shape.numpy()[grid.axis]) // block, grid.axis)
        return np.asarray(along(op, factor, grid.axis, x))

    def make() -> ir.TensorProtocol:
        steps = np.rint(tensor.numpy().astype(np.float32) / spread(grid.scale)) + spread(grid.zero)
        return ir.Tensor(np.asarray(steps.clip(*grid.limits), np.int32).astype(grid.dtype.numpy()))

    return op.lazy(make, grid.dtype, tensor.shape.numpy())


def _unblocked(op: Writer, grid: Grid, block: int, x: ir.Value) -> Grid:
    """Repeats a scale and a zero point that hold for a block, so that each element has its own."""
    if not block:
        return grid
    floats = levels_of(op, x).floats if x.dtype == grid.dtype else x
    blocks = op.Div(op.Range(0, op.Gather(op.Shape(floats), grid.axis), 1), block)
    scale, zero = (op.Gather(each, blocks, axis=grid.axis) if rank_of(each) else each for each in grid[1:3])
    return Grid(grid.dtype, scale, zero)
