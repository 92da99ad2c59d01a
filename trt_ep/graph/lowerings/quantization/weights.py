"""Constant integers, kept as small in the plan as in the model.

TensorRT lets an int4 or int8 constant feed only a DequantizeLinear, and that takes no zero point. So unsigned integers
are shifted to signed ones, and what else it refuses follows a DequantizeLinear by 1, as arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.context import NodeContext
from trt_ep.graph.rewrite import Writer
from trt_ep.spec.dtypes import Array


class Weight(NamedTuple):
    """Integers of at most 8 bits, which are read only for a build."""

    read: Callable[[], Array]
    """Gives them as int8, less `shift`."""
    shape: tuple[int, ...]
    bits: int
    shift: int
    is_scaled_apart: bool = False
    """Whether the scales must follow as arithmetic, whatever they are."""

    def padded(self, axis: int, block: int) -> Weight:
        """Returns the weight padded to a whole number of blocks along the axis."""
        widths = [(0, -size % block if at == axis else 0) for at, size in enumerate(self.shape)]
        shape = tuple(size + more for size, (_, more) in zip(self.shape, widths, strict=True))
        return self if shape == self.shape else self._replace(read=lambda: np.pad(self.read(), widths), shape=shape)


def middle(dtype: ir.DataType) -> int:
    """Returns the zero point that makes an integer type symmetric."""
    return 0 if dtype.is_signed() else 1 << (dtype.bitwidth - 1)


def weight_of(value: ir.Value | None) -> Weight | None:
    """Returns the value as a Weight, or None unless it is a constant of integers with at most 8 bits."""
    tensor = None if value is None else value.const_value
    if tensor is None or not tensor.dtype.is_integer() or tensor.dtype.bitwidth > 8:
        return None
    shift = middle(tensor.dtype)
    return Weight(lambda: shifted(tensor.numpy(), shift), tuple(tensor.shape.numpy()), tensor.dtype.bitwidth, shift)


def shifted(integers: Array, shift: int) -> Array:
    """Returns the integers less `shift`, as int8."""
    return (integers.astype(np.uint8) - np.uint8(shift)).view(np.int8) if shift else integers.astype(np.int8)


def as_offered(op: Writer, node: ir.Node, weight: Weight) -> Weight:
    """Returns the weight, scaled apart if TensorRT has refused the node once.

    The full edition takes no negative scale.
    """
    if not NodeContext(node).levels_to_expand:
        return weight
    NodeContext(node).expansion_level = 1
    op.notes.append("its weights are scaled in a step of their own, since this TensorRT refuses their blocks")
    return weight._replace(is_scaled_apart=True)


def takes_scale(op: Writer, weight: Weight, scale: Array, axis: int, block: int) -> bool:
    """Returns whether TensorRT's DequantizeLinear applies this scale as ONNX means it."""
    rank = len(weight.shape)
    is_int4 = type_in_plan(op, weight) == ir.DataType.INT4
    if weight.is_scaled_apart:
        return False
    if block and scale.size > 1:
        # TensorRT takes the block's size from the shapes, which is wrong if the last block is short.
        return is_int4 and rank > 1 and axis >= rank - 2 and weight.shape[axis] % block == 0
    return rank > 0 and not block and bool((scale > 0).all())


def dequantized(op: Writer, weight: Weight, scale: Array, zero: Array, axis: int = 0, block: int = 0) -> ir.Value:
    """Returns what ONNX's DequantizeLinear gives, in the scale's type. The axis must not be negative."""
    if block and weight.shape[axis] % block:
        whole = dequantized(op, weight.padded(axis, block), scale, zero, axis, block)
        return op.Slice(whole, [0], [weight.shape[axis]], [axis])
    offset = (zero.astype(np.float32) - weight.shift).astype(scale.dtype)
    if not offset.any() and takes_scale(op, weight, scale, axis, block):
        scale = scale if scale.size > 1 else scale.reshape(())
        return op.DequantizeLinear(_in_plan(op, weight), op.constant(scale), axis=axis, block_size=block or None)

    def spread(factor: Array) -> Array:
        if factor.size == 1:
            return factor.reshape(())
        return np.expand_dims(factor, axis + 1) if block else factor.reshape(-1, *[1] * (len(shape) - axis - 1))

    shape = weight.shape
    if block:
        shape = (*shape[:axis], shape[axis] // block, block, *shape[axis + 1 :])
    result = as_floats(op, weight._replace(read=lambda: weight.read().reshape(shape), shape=shape), scale.dtype)
    if offset.any():
        result = op.Sub(result, spread(offset))
    if (scale != 1).any():
        result = op.Mul(result, spread(scale))
    return op.Reshape(result, weight.shape) if block else result


def as_floats(op: Writer, weight: Weight, dtype: np.dtype[np.generic]) -> ir.Value:
    """Returns the integers less their shift, as floats.

    A few become a constant, since TensorRT refuses a single one.
    """
    if math.prod(weight.shape) < 1024:
        return op.constant(ir.Tensor(np.asarray(weight.read(), dtype)))
    return op.DequantizeLinear(_in_plan(op, weight), op.constant(np.ones((), dtype)))


def type_in_plan(op: Writer, weight: Weight) -> ir.DataType:
    """Returns the type in which the plan keeps a weight. TensorRT refuses an odd number of int4 elements."""
    if weight.bits > 4 or math.prod(weight.shape) % 2 or is_for_turing(op):
        return ir.DataType.INT8
    return ir.DataType.INT4


def is_for_turing(op: Writer) -> bool:
    """Returns whether the plan must run on sm75, which has no int4 and no matrix products in float32."""
    return op.target.is_turing


def _in_plan(op: Writer, weight: Weight) -> ir.Value:
    dtype = type_in_plan(op, weight)

    def make() -> ir.TensorProtocol:
        if dtype == ir.DataType.INT8:
            return ir.Tensor(np.ascontiguousarray(weight.read()).reshape(weight.shape))
        nibbles = weight.read().reshape(-1).view(np.uint8)
        return ir.PackedTensor(nibbles[::2] & 15 | nibbles[1::2] << 4, dtype, shape=weight.shape)

    return op.lazy(make, dtype, weight.shape)
