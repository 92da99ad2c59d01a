"""Between floats and integers: by a pair of nodes that TensorRT turns into int8 kernels, or else by arithmetic."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.quantization import tensors
from trt_ep.graph.lowerings.quantization.tensors import FLOAT, INT8, UINT8, Levels, Number, number, rank_of
from trt_ep.graph.lowerings.quantization.weights import dequantized, middle, weight_of
from trt_ep.graph.lowerings.single_precision import in_fp32
from trt_ep.graph.nodes import made_by, operands
from trt_ep.graph.rewrite import Unsupported, Writer

IN_FLOAT = (
    "computed in float, since TensorRT's int8 must be static and symmetric. To keep int8, use quantize_static with "
    "activation_type=QInt8, weight_type=QInt8 and extra_options={'ActivationSymmetric': True}"
)
# These give NaN for finite operands, such as the 0 / 0 that a coarse grid makes of two small values.
_MAKING_NAN = ("Div", "Mod", "Pow", "Sqrt", "Log", "Asin", "Acos", "Acosh", "Atanh")


class Grid(NamedTuple):
    """The integers of `dtype` stand for `(integer - zero) * scale`. Both are scalars, or run along `axis`."""

    dtype: ir.DataType
    scale: Number
    zero: Number
    axis: int = -1

    @property
    def is_int8(self) -> bool:
        """Whether TensorRT has this grid as real int8. It counts uint8 around 128 as int8 around 0."""
        if self.dtype not in (INT8, UINT8) or isinstance(self.zero, ir.Value) or rank_of(self.scale) > 1:
            return False
        is_positive = isinstance(self.scale, ir.Value) or bool((self.scale > 0).all())
        return is_positive and bool((self.zero == middle(self.dtype)).all())

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest integer."""
        half = 1 << (self.dtype.bitwidth - 1)
        return middle(self.dtype) - half, middle(self.dtype) + half - 1


def grid_of(
    op: Writer, dtype: ir.DataType | None, scale: ir.Value | None, zero: ir.Value | None, axis: int = -1
) -> Grid:
    """Returns the grid that a node's scale and zero point describe.

    Raises Unsupported unless `dtype` is an integer type.
    """
    if dtype is None or not dtype.is_integer():
        raise Unsupported("only quantization to integers is lowered")
    return Grid(dtype, number(op, scale, 1), number(op, zero), axis)


def result_grid(op: Writer, node: ir.Node, at: int) -> Grid:
    """Returns the grid of a node's output, whose scale and zero point are the inputs from `at`."""
    scale, zero = operands(node, at + 2)[at:]
    return grid_of(op, node.outputs[0].dtype, scale, zero)


def quantize(op: Writer, x: ir.Value, grid: Grid) -> ir.Value:
    """Returns what QuantizeLinear gives."""
    if grid.is_int8 and tensors.has_axes(x):
        signed = op.QuantizeLinear(x, _scale_as(op, grid, x.dtype), axis=grid.axis, output_dtype=INT8)
        return tensors.from_int8(op, signed, grid.dtype)
    scale, zero = (along(op, each, grid.axis, x) for each in (grid.scale, grid.zero))
    steps = in_fp32(op.Div(op.cast(x, FLOAT), scale))
    if made_by(x, *_MAKING_NAN):  # ONNX Runtime quantizes a NaN to the least integer, and so answers in numbers.
        steps = op.Where(op.IsNaN(steps), -(2.0**grid.dtype.bitwidth), steps)
    return rounded(op, steps, grid._replace(zero=zero))


def rounded(op: Writer, steps: ir.Value, grid: Grid, has_zero: bool = False) -> ir.Value:
    """Rounds floats that are already divided by the scale.

    Some kernels add the zero point first, which decides ties.
    """
    if not grid.is_int8:
        op.notes.append(IN_FLOAT)
    whole = op.Round(steps)
    zero = 0.0
    if not has_zero and (isinstance(grid.zero, ir.Value) or grid.zero.ndim):
        whole = op.Add(whole, grid.zero)
    elif not has_zero:
        zero = float(grid.zero)  # type: ignore[arg-type]
    clipped = op.Clip(whole, *(limit - zero for limit in grid.limits))
    return tensors.as_integers(op, Levels(clipped, zero), grid.dtype)


def dequantize(op: Writer, value: ir.Value, grid: Grid, dtype: ir.DataType = FLOAT) -> ir.Value:
    """Returns what DequantizeLinear gives."""
    weight = weight_of(value)
    _, scale, zero, axis = grid
    if weight and not isinstance(scale, ir.Value) and not isinstance(zero, ir.Value):
        if len(weight.shape) > 1 and (zero != weight.shift).any():
            op.notes.append(IN_FLOAT)
        return dequantized(op, weight, scale.astype(dtype.numpy()), zero, axis % max(len(weight.shape), 1))
    if value.const_value is None and grid.is_int8 and tensors.has_axes(value):
        return op.DequantizeLinear(tensors.to_int8(op, value), _scale_as(op, grid, dtype), axis=axis)
    if value.const_value is None and not grid.is_int8:
        op.notes.append(IN_FLOAT)
    scale, zero = (along(op, each, axis, value) for each in (scale, zero))
    return op.cast(op.Mul(tensors.less(op, value, zero), scale), dtype)


def along(op: Writer, factor: Number, axis: int, like: ir.Value) -> Number:
    """Reshapes a vector so that it broadcasts along that axis of `like`."""
    if rank_of(factor) != 1 or axis == -1:
        return factor
    if axis >= 0 and like.shape is None:
        raise Unsupported("it is quantized along an axis of a tensor whose rank is unknown")
    shape = [-1, *[1] * (len(like.shape or ()) - axis - 1 if axis >= 0 else -axis - 1)]
    return op.Reshape(factor, shape) if isinstance(factor, ir.Value) else factor.reshape(shape)


def _scale_as(op: Writer, grid: Grid, dtype: ir.DataType | None) -> ir.Value:
    assert dtype is not None
    if isinstance(grid.scale, ir.Value):
        return op.cast(grid.scale, dtype)
    return op.constant(np.asarray(grid.scale, dtype.numpy()))
