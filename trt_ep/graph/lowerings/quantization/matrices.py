"""Products with a constant matrix of integers, written so that TensorRT never expands the matrix into scratch memory.

TensorRT fuses a DequantizeLinear into the MatMul that reads it directly, and only in these forms:

- int8 with one scale, unless that scale is 1;
- int8 with a scale for each column, if both sizes are even and the other operand has more than one row;
- int4 in two or more blocks, if both sizes are even.

So 8-bit blocks become twice as many rows of int4, and what a zero point takes away is subtracted from the product.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.quantization.weights import Weight, dequantized, is_for_turing
from trt_ep.graph.lowerings.single_precision import in_fp32, widened
from trt_ep.graph.rewrite import Unsupported, Writer
from trt_ep.graph.types import static_sizes
from trt_ep.spec.dtypes import Array

_IN_PARTS = (
    "computed in parts so that its weights stay quantized, and in float32 since the parts may be far larger than "
    'their sum; precision="fp16" puts the products in float16'
)
_AHEAD_OF_TIME = "its weights are dequantized ahead of time, since sm75 has no product with weights in this form"


class Matrix(NamedTuple):
    """Stands for `(weight.read() - offset) * scale`, of shape [depth, columns]."""

    weight: Weight
    scale: Array
    """A scalar, a vector along `axis`, or a matrix with an element for each block along `axis`."""
    offset: Array
    """The zero point less the weight's shift, in float32. It is a scalar, or laid out as the scale is."""
    axis: int
    block: int

    def transposed(self) -> Matrix:
        """Returns the same matrix with its rows as columns."""
        weight = self.weight._replace(read=lambda: self.weight.read().T, shape=self.weight.shape[::-1])
        return Matrix(weight, self.scale.T, self.offset.T, 1 - self.axis, self.block)


def matrix_of(weight: Weight, scale: Array, zero: Array, axis: int, block: int = 0) -> Matrix:
    """Returns the matrix that a DequantizeLinear reads. A single block counts as a scale for each row or column.

    Raises Unsupported if their shapes do not fit together.
    """
    offset = zero.astype(np.float32) - weight.shift
    axis %= 2
    expected = [weight.shape[axis]]
    if block:
        expected = list(weight.shape)
        expected[axis] = -(-weight.shape[axis] // block)
    if any(each.size != 1 and list(each.shape) != expected for each in (scale, offset)):
        raise Unsupported("the shapes of its scales and zero points do not fit its weights")
    if block and weight.shape[axis] > block and scale.size > 1:
        return Matrix(weight, scale, offset if offset.size > 1 else offset.reshape(()), axis, block)
    if block:
        axis = 1 - axis
    return Matrix(weight, _flattened(scale), _flattened(offset), axis, 0)


def fuses_as_it_is(op: Writer, x: ir.Value, matrix: Matrix) -> bool:
    """Returns whether a plain DequantizeLinear of the matrix is fused into its product with `x`."""
    weight = matrix.weight
    if matrix.offset.any():
        return False
    if weight.bits > 4:
        return not matrix.block and _scale_fuses(x, matrix)
    return bool(matrix.block) and not is_for_turing(op) and _padded(matrix).weight.shape == weight.shape


def product(op: Writer, x: ir.Value, matrix: Matrix) -> ir.Value:
    """Returns `x @ matrix`, in float32 if it is a sum of parts, and otherwise in the type of `x`."""
    assert x.dtype is not None
    if matrix.weight.is_scaled_apart:
        scale = matrix.scale.astype(x.dtype.numpy())
        zero = matrix.offset + matrix.weight.shift
        return op.MatMul(x, dequantized(op, matrix.weight, scale, zero, matrix.axis, matrix.block))
    if matrix.scale.ndim == 0 and matrix.offset.ndim == 0:
        matrix = matrix._replace(axis=1)  # What holds for the whole matrix holds for each column.
    if matrix.weight.bits > 4 and not matrix.block and matrix.axis == 1:
        return _by_columns(op, x, _recentred(matrix))
    if is_for_turing(op):
        return _dequantized_ahead(op, x, matrix)
    return _by_blocks(op, x, _in_blocks(matrix))


def with_zeros_appended(op: Writer, x: ir.Value, count: int) -> ir.Value:
    """Pads the last axis, to meet weights that have been padded."""
    return op.Pad(x, [0, count], None, [-1]) if count else x


def _by_columns(op: Writer, x: ir.Value, matrix: Matrix) -> ir.Value:
    if fuses_as_it_is(op, x, matrix):
        return _plain_product(op, x, matrix)
    if is_for_turing(op) and x.dtype != ir.DataType.FLOAT:
        return _dequantized_ahead(op, x, matrix)
    x = _for_parts(op, x)
    scale = matrix.scale.astype(np.float32)
    if _scale_fuses(x, matrix):
        result = _plain_product(op, x, matrix)
    else:
        unit = _power_of_two_near(scale)
        result = in_fp32(op.Mul(_plain_product(op, x, matrix._replace(scale=unit)), scale / unit))
    if not matrix.offset.any():
        return result
    share, count = _shrunken_sum(op, x, matrix.weight.shape[0], keepdims=1)
    return op.Sub(result, op.Mul(share, matrix.offset * scale * count))


def _by_blocks(op: Writer, x: ir.Value, matrix: Matrix) -> ir.Value:
    depth, columns = matrix.weight.shape
    matrix = _padded(matrix)
    if matrix.weight.bits <= 4 and matrix.offset.any():
        op.notes.append("its zero points cost a second, small product; quantize with is_symmetric=True to spare it")
    if matrix.weight.bits > 4 or matrix.offset.any():
        x = _for_parts(op, x)
    x = with_zeros_appended(op, x, matrix.weight.shape[0] - depth)
    if matrix.weight.bits > 4:
        result = _nibble_product(op, x, matrix)
        matrix = matrix._replace(offset=matrix.offset - 8)
    else:
        result = _plain_product(op, x, matrix)
    if matrix.offset.any():
        result = op.Sub(result, _offsets_share(op, x, matrix))
    if matrix.weight.shape[1] > columns:
        result = op.Slice(result, [0], [columns], [-1])
    return result


def _plain_product(op: Writer, x: ir.Value, matrix: Matrix) -> ir.Value:
    """Returns the product without the offsets, in the type of `x`."""
    assert x.dtype is not None
    scale = matrix.scale.astype(x.dtype.numpy())
    zero = np.asarray(matrix.weight.shift)
    return op.MatMul(x, dequantized(op, matrix.weight, scale, zero, matrix.axis, matrix.block))


def _nibble_product(op: Writer, x: ir.Value, matrix: Matrix) -> ir.Value:
    """Returns the product with 8-bit weights less 8, which are `16 * high + low` in signed nibbles.

    Each row becomes a row of high nibbles and a row of low ones. Two separate products would write two results.
    """
    depth, columns = matrix.weight.shape

    def read() -> Array:
        integers = matrix.weight.read()
        return np.stack([integers >> 4, (integers & 15) - 8], axis=1).reshape(2 * depth, columns)

    nibbles = matrix._replace(weight=Weight(read, (2 * depth, columns), bits=4, shift=0))
    if matrix.axis == 0:
        nibbles = nibbles._replace(block=2 * matrix.block)
    else:
        nibbles = nibbles._replace(scale=np.repeat(matrix.scale, 2, axis=0))
    pairs = op.Mul(op.Unsqueeze(x, [-1]), [1, 1 / 16])
    return in_fp32(op.Mul(_plain_product(op, _with_last_axes(op, pairs, x, [2 * depth]), nibbles), 16))


def _with_last_axes(op: Writer, value: ir.Value, like: ir.Value, sizes: list[int]) -> ir.Value:
    """Reshapes to the shape of `like`, with these sizes in place of its last."""
    return op.Reshape(value, op.Concat(op.Shape(like, end=-1), sizes, axis=0), allowzero=1)


def _offsets_share(op: Writer, x: ir.Value, matrix: Matrix) -> ir.Value:
    """Returns `x @ (offset * scale)`. That matrix is constant within a block, so one line of each block is enough."""
    offset = matrix.offset
    common = 1.0
    if offset.min() == offset.max():  # The plan then shares the scales with the DequantizeLinear.
        common = float(offset.flat[0])
        offset = np.ones((), np.float32)

    def by_column() -> ir.TensorProtocol:
        return ir.Tensor(np.ascontiguousarray((offset * matrix.scale.astype(np.float32)).T))

    lines = op.lazy(by_column, ir.DataType.FLOAT, matrix.scale.shape[::-1])
    if matrix.axis == 1:
        owners = np.arange(matrix.weight.shape[1]) // matrix.block
        return op.Gather(
            in_fp32(op.Mul(_times_transposed(op, x, lines, matrix.scale.shape[1]), common)), owners, axis=-1
        )
    blocks = _with_last_axes(op, x, x, [len(matrix.scale), matrix.block])
    shares, count = _shrunken_sum(op, blocks, matrix.block, keepdims=0)
    return in_fp32(op.Mul(_times_transposed(op, shares, lines, matrix.scale.shape[1]), common * count))


def _times_transposed(op: Writer, x: ir.Value, lines: ir.Value, count: int) -> ir.Value:
    """Multiplies by the transpose of `lines` without a Transpose, which TensorRT would fold into a second copy."""
    rows = op.Gemm(op.Flatten(x, axis=-1), lines, transB=1)
    return _with_last_axes(op, rows, x, [count])


def _shrunken_sum(op: Writer, x: ir.Value, length: int, keepdims: int) -> tuple[ir.Value, float]:
    """Returns the sum over the last axis divided by a power of two, so that it cannot overflow, and that power."""
    count = 2.0 ** (length - 1).bit_length()
    return op.ReduceSum(in_fp32(op.Mul(x, 1 / count)), [-1], keepdims=keepdims), count


def _for_parts(op: Writer, x: ir.Value) -> ir.Value:
    """Returns the operand in float32. In 16 bits a part could overflow, or be rounded by more than the whole result."""
    if x.dtype != ir.DataType.FLOAT:
        op.notes.append(_IN_PARTS)
    return widened(op, x)


def _dequantized_ahead(op: Writer, x: ir.Value, matrix: Matrix) -> ir.Value:
    """Dequantizes the matrix now, for sm75, which lacks int4 and would expand the other forms at every run."""
    dtype = x.dtype
    assert dtype is not None

    def spread(factor: Array) -> Array:
        if matrix.block and factor.ndim:
            return np.take(factor, np.arange(matrix.weight.shape[matrix.axis]) // matrix.block, matrix.axis)
        return factor.reshape(-1, 1) if matrix.axis == 0 else factor

    def make() -> ir.TensorProtocol:
        floats = matrix.weight.read().astype(np.float32, order="C")
        floats -= spread(matrix.offset)
        floats *= spread(matrix.scale.astype(np.float32))
        return ir.Tensor(floats.astype(dtype.numpy(), copy=False))

    op.notes.append(_AHEAD_OF_TIME)
    return op.MatMul(x, op.lazy(make, dtype, matrix.weight.shape))


def _scale_fuses(x: ir.Value, matrix: Matrix) -> bool:
    """Returns whether TensorRT fuses this scale of an int8 matrix that has no blocks."""
    if not (matrix.scale > 0).all():
        return False
    if matrix.scale.ndim == 0:
        return bool(matrix.scale != 1)
    sizes = static_sizes(x)
    is_one_row = sizes is not None and all(size == 1 for size in sizes[:-1])
    return not is_one_row and all(size % 2 == 0 for size in matrix.weight.shape)


def _power_of_two_near(scale: Array) -> Array:
    """Returns a scale that rounds nothing, keeps the product near its final size, and is less than 1."""
    exponent = math.frexp(float(np.abs(scale).max()))[1] - 1
    return np.asarray(2.0 ** min(exponent, -1), np.float32)


def _recentred(matrix: Matrix) -> Matrix:
    """Subtracts from each column as much of its offset as int8 has room for, which is often all of it."""
    if not matrix.offset.any():
        return matrix
    weight = matrix.weight
    integers = weight.read()
    least = integers.min(axis=0).astype(np.float32)
    greatest = integers.max(axis=0).astype(np.float32)
    taken = np.clip(np.rint(matrix.offset), greatest - 127, least + 128)
    moved = weight._replace(read=lambda: (weight.read() - taken.astype(np.int16)).astype(np.int8))
    return matrix._replace(weight=moved, offset=matrix.offset - taken)


def _in_blocks(matrix: Matrix) -> Matrix:
    """Repeats a scale that holds for a whole row, column or matrix for each of several blocks."""
    if matrix.block:
        return matrix
    axis = 1 - matrix.axis
    length = matrix.weight.shape[axis]
    block = 128 if length > 128 else 16
    shape = list(matrix.weight.shape)
    shape[axis] = -(-length // block)

    def repeated(factor: Array) -> Array:
        return np.broadcast_to(np.expand_dims(factor.reshape(-1), axis), shape)

    return Matrix(matrix.weight, repeated(matrix.scale), repeated(matrix.offset), axis, block)


def _padded(matrix: Matrix) -> Matrix:
    """Returns the matrix padded to whole blocks, and to an even number of lines of them."""
    across = 1 - matrix.axis
    weight = matrix.weight.padded(matrix.axis, matrix.block).padded(across, 2)
    widths = [(0, 0), (0, 0)]
    widths[across] = (0, matrix.weight.shape[across] % 2)

    def padded(factor: Array) -> Array:
        return np.pad(factor, widths, "edge") if factor.ndim else factor

    return matrix._replace(weight=weight, scale=padded(matrix.scale), offset=padded(matrix.offset))


def _flattened(factor: Array) -> Array:
    return factor.reshape(() if factor.size == 1 else -1)
