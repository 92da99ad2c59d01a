"""Products of floats with quantized weights, and quantized tables."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.quantization.grid import grid_of
from trt_ep.graph.lowerings.quantization.matrices import Matrix, fuses_as_it_is, matrix_of, product, with_zeros_appended
from trt_ep.graph.lowerings.quantization.weights import (
    Weight,
    as_offered,
    dequantized,
    is_for_turing,
    shifted,
    weight_of,
)
from trt_ep.graph.lowerings.single_precision import spare_bfloat16, widened
from trt_ep.graph.nodes import attribute, constant, made_by, operands, required
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer
from trt_ep.spec.dtypes import Array

_NOT_CONSTANT = "TensorRT needs quantized weights, scales and zero points to be constants"
_DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")

rules = Rules()


@rules.on("com.microsoft.MatMulNBits")
def _matmul_nbits(op: Writer, node: ir.Node) -> Results:
    """Lowers MatMulNBits. It ignores `accuracy_level`, which only permits a coarser product.

    Given `g_idx`, ONNX Runtime's CPU kernel drops packed zero points. This follows the operator's definition.
    """
    x, data, scales, zero_points, groups, bias = operands(node, 6)
    assert x is not None
    spare_bfloat16(node)
    if attribute(node, "weight_prepacked"):
        raise Unsupported("its weights are packed for one of ONNX Runtime's CUDA kernels; export them unpacked")
    depth, columns, block = (attribute(node, name) for name in ("K", "N", "block_size"))
    bits = _bits(node)
    blocks = -(-depth // block)
    packed = _contents(data).reshape(columns, blocks * block * bits // 8)
    scale = _contents(scales).reshape(columns, blocks).T
    zero = np.asarray(1 << (bits - 1))
    if zero_points is not None:
        zero = _contents(zero_points).reshape(columns, -1)
        zero = (_unpacked(zero, bits)[:, :blocks] if zero.dtype == np.uint8 else zero).T
    rows: Array | slice = slice(None)
    group = np.arange(depth) // block if groups is None else _contents(groups)[:depth]
    if group.min() < 0 or group.max() >= blocks:
        raise Unsupported("its g_idx names a group that has no scale")
    if (group != np.arange(depth) // block).any():
        order, owners = _sorted_into_blocks(group, block)
        x = op.Gather(with_zeros_appended(op, x, int(order.max() == depth)), order, axis=-1)
        rows = np.minimum(order, depth - 1)
        scale = scale[owners]
        zero = zero[owners] if zero.ndim else zero
    else:
        x = with_zeros_appended(op, x, -depth % block)
    shift = 1 << (bits - 1)
    weight = Weight(lambda: shifted(_unpacked(packed, bits), shift).T[rows], (len(scale) * block, columns), bits, shift)
    result = product(op, x, matrix_of(as_offered(op, node, weight), scale, zero, 0, block))
    return op.cast(_with_bias(op, result, bias), x.dtype)


@rules.on("MatMul", "Gemm")
def _product_with_dequantized(op: Writer, node: ir.Node) -> Results:
    """Lowers a product with dequantized weights, unless TensorRT fuses its DequantizeLinear as it is."""
    x, right = required(node, 2)
    matrix = _matrix_behind(right)
    if matrix is None or x.dtype is None or matrix.scale.dtype != x.dtype.numpy():
        return None
    dtype = x.dtype
    spare_bfloat16(node)
    if attribute(node, "transB"):
        matrix = matrix.transposed()
    if attribute(node, "transA"):
        x = op.Transpose(x, perm=[1, 0])
    if fuses_as_it_is(op, x, matrix) or _is_real_int8(op, node.inputs[0], matrix):
        return None
    matrix = matrix._replace(weight=as_offered(op, node, matrix.weight))
    alpha = attribute(node, "alpha", 1.0)
    if alpha != 1 and not is_for_turing(op):
        x = widened(op, x)  # The product may overflow 16 bits until alpha has scaled it.
    result = product(op, x, matrix)
    if alpha != 1:
        result = op.Mul(result, alpha)
    return op.cast(_with_bias(op, result, operands(node, 3)[2], attribute(node, "beta", 1.0)), dtype)


@rules.on("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(op: Writer, node: ir.Node) -> Results:
    """Dequantizes the table and then gathers, since TensorRT cannot gather from a quantized constant.

    The plan keeps one copy of a table that a product shares.
    """
    data, indices, scales, zero_points = operands(node, 4)
    assert data is not None
    if data.dtype is None or not data.dtype.is_integer():
        raise Unsupported("only tables of integers are lowered")
    scale = _contents(scales)
    if data.dtype == ir.DataType.UINT8:
        packed = _contents(data)
        bits = _bits(node)
        shape = (*packed.shape[:-1], packed.shape[-1] * 8 // bits)
        shift = 1 << (bits - 1)
        weight = Weight(lambda: shifted(_unpacked(packed, bits), shift), shape, bits, shift)
        zero = np.asarray(shift)
        if zero_points is not None:
            zero = _unpacked(_contents(zero_points), bits)[..., : scale.shape[-1]]
    elif nibbles := weight_of(data):
        weight = nibbles
        zero = np.asarray(0) if zero_points is None else _contents(zero_points)
    else:
        raise Unsupported(_NOT_CONSTANT)
    axis = attribute(node, "quantize_axis", 1) % len(weight.shape)
    block = attribute(node, "block_size", 128)
    table = dequantized(op, as_offered(op, node, weight), scale, zero, axis, block)
    return op.Gather(table, indices, axis=attribute(node, "gather_axis", 0))


def _matrix_behind(value: ir.Value | None) -> Matrix | None:
    """Returns the constant matrix that the value is dequantized from, perhaps by way of a Transpose."""
    transpose = made_by(value, "Transpose")
    if transpose is not None and list(attribute(transpose, "perm", [1, 0])) == [1, 0]:
        matrix = _matrix_behind(transpose.inputs[0])
        return None if matrix is None else matrix.transposed()
    source = made_by(value, *_DEQUANTIZE)
    if source is None:
        return None
    data, scales, zero_points = operands(source, 3)
    weight = weight_of(data)
    scale = constant(scales)
    zero = np.asarray(0) if zero_points is None else constant(zero_points)
    if weight is None or scale is None or zero is None or len(weight.shape) != 2 or 0 in weight.shape:
        return None
    if not np.isfinite(scale.astype(np.float32)).all():
        return None
    return matrix_of(weight, scale, zero, attribute(source, "axis", 1), attribute(source, "block_size", 0))


def _is_real_int8(op: Writer, x: ir.Value | None, matrix: Matrix) -> bool:
    """Returns whether both operands are symmetric int8, which TensorRT multiplies as integers at any size."""
    source = made_by(x, *_DEQUANTIZE)
    if source is None or matrix.weight.bits != 8 or matrix.block or matrix.offset.any():
        return False
    integers, scale, zero = operands(source, 3)
    if integers is None or integers.dtype is None or not integers.dtype.is_integer():
        return False
    return grid_of(op, integers.dtype, scale, zero).is_int8


def _with_bias(op: Writer, result: ir.Value, bias: ir.Value | None, beta: float = 1) -> ir.Value:
    if bias is None or beta == 0:
        return result
    bias = op.cast(bias, result.dtype)
    return op.Add(result, bias if beta == 1 else op.Mul(bias, beta))


def _sorted_into_blocks(group: Array, block: int) -> tuple[Array, Array]:
    """Returns the rows in an order that gives each block one group, and that group. `len(group)` fills the gaps."""
    members = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])
    filled = [np.pad(rows, (0, -len(rows) % block), constant_values=len(group)) for rows in members]
    return np.concatenate(filled), np.repeat(np.arange(len(filled)), [len(rows) // block for rows in filled])


def _bits(node: ir.Node) -> int:
    bits: int = attribute(node, "bits", 4)
    if bits not in (2, 4, 8):
        raise Unsupported(f"weights of {bits} bits are not lowered; quantize to 2, 4 or 8")
    return bits


def _unpacked(packed: Array, bits: int) -> Array:
    """Returns the fields of each byte along the last axis, lowest first."""
    fields = [packed >> at & (1 << bits) - 1 for at in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*packed.shape[:-1], -1)


def _contents(value: ir.Value | None) -> Array:
    """Returns a constant's contents, also through a Reshape, which stays unfolded on a large table of tied weights."""
    if (reshape := made_by(value, "Reshape")) and (shape := constant(reshape.inputs[1])) is not None and all(shape):
        return _contents(reshape.inputs[0]).reshape(shape)
    if (contents := constant(value)) is None:
        raise Unsupported(_NOT_CONSTANT)
    return contents
