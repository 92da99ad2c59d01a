"""Products and tables whose weights alone are quantized, in blocks.

TensorRT fuses a blocked int4 DequantizeLinear into the MatMul that reads it, so nothing is put between the two.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.quantization.weights import Weight, as_offered, dequantized, shifted, weight_of
from trt_ep.graph.nodes import attribute, constant, made_by, operands
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer
from trt_ep.spec.dtypes import Array

_NOT_CONSTANT = "TensorRT needs quantized weights, scales and zero points to be constants"

rules = Rules()


@rules.on("com.microsoft.MatMulNBits")
def _matmul_nbits(op: Writer, node: ir.Node) -> Results:
    """`accuracy_level` only permits a coarser product, so it is ignored.

    Given `g_idx`, ONNX Runtime's CPU kernel drops packed zero points. This follows the operator's definition.
    """
    x, data, scales, zero_points, groups, bias = operands(node, 6)
    assert x is not None
    if attribute(node, "weight_prepacked"):
        raise Unsupported("its weights are packed for one of ONNX Runtime's CUDA kernels; export them unpacked")
    depth, columns, block = (attribute(node, name) for name in ("K", "N", "block_size"))
    bits, blocks = _bits(node), -(-depth // block)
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
        x = op.Gather(_widened(op, x, int(order.max() == depth)), order, axis=-1)
        rows, scale, zero = np.minimum(order, depth - 1), scale[owners], zero[owners] if zero.ndim else zero
    else:
        x = _widened(op, x, -depth % block)
    shift = 1 << (bits - 1)
    weight = Weight(lambda: shifted(_unpacked(packed, bits), shift).T[rows], (len(scale) * block, columns), bits, shift)
    result = _product(op, x, as_offered(op, node, weight), scale, zero, block)
    return result if bias is None else op.Add(result, bias)


@rules.on("MatMul")
def _matmul_on_blocks(op: Writer, node: ir.Node) -> Results:
    """The same product in the QDQ format, if its DequantizeLinear would need arithmetic after it."""
    x, right = node.inputs
    if x is None or not (source := made_by(right, "DequantizeLinear")) or attribute(source, "output_dtype"):
        return None
    data, scales, zero_points = operands(source, 3)
    weight, scale, block = weight_of(data), constant(scales), attribute(source, "block_size", 0)
    zero = np.asarray(0) if zero_points is None else constant(zero_points)
    if weight is None or scale is None or zero is None or not block or len(weight.shape) != 2:
        return None
    missing, zero = -weight.shape[0] % block, zero.astype(np.float32)
    if attribute(source, "axis", 1) not in (0, -2) or not (missing or (zero != weight.shift).any()):
        return None
    weight = as_offered(op, node, weight.padded(0, block))
    return _product(op, _widened(op, x, missing), weight, scale, zero, block)


@rules.on("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(op: Writer, node: ir.Node) -> Results:
    """TensorRT gathers no quantized constant. It keeps one copy of a table that a product shares."""
    data, indices, scales, zero_points = operands(node, 4)
    assert data is not None
    if data.dtype is None or not data.dtype.is_integer():
        raise Unsupported("only tables of integers are lowered")
    scale = _contents(scales)
    if data.dtype == ir.DataType.UINT8:
        packed, bits = _contents(data), _bits(node)
        shape, shift = (*packed.shape[:-1], packed.shape[-1] * 8 // bits), 1 << (bits - 1)
        weight = Weight(lambda: shifted(_unpacked(packed, bits), shift), shape, bits, shift)
        zero = np.asarray(shift)
        if zero_points is not None:
            zero = _unpacked(_contents(zero_points), bits)[..., : scale.shape[-1]]
    elif nibbles := weight_of(data):
        weight, zero = nibbles, np.asarray(0) if zero_points is None else _contents(zero_points)
    else:
        raise Unsupported(_NOT_CONSTANT)
    axis, block = attribute(node, "quantize_axis", 1) % len(weight.shape), attribute(node, "block_size", 128)
    table = dequantized(op, as_offered(op, node, weight), scale, zero, axis, block)
    return op.Gather(table, indices, axis=attribute(node, "gather_axis", 0))


def _product(op: Writer, x: ir.Value, weight: Weight, scale: Array, zero: Array, block: int) -> ir.Value:
    """A zero point lowers all of its block by one amount, so its share of the product needs only the block's sum."""
    result = op.MatMul(x, dequantized(op, weight, scale, np.asarray(weight.shift), 0, block))
    offset = zero.astype(np.float32) - weight.shift
    if not offset.any():
        return result
    op.notes.append("its zero points cost a second, small product; quantize with is_symmetric=True to spare it")
    in_blocks = op.Reshape(x, op.Concat(op.Shape(x, end=-1), [len(scale), block], axis=0), allowzero=1)
    sums = op.ReduceSum(in_blocks, [-1], keepdims=0)
    assert x.dtype is not None
    lowered_by = op.lazy(lambda: ir.Tensor((offset * scale).astype(scale.dtype)), x.dtype, scale.shape)
    return op.Sub(result, op.MatMul(sums, lowered_by))


def _widened(op: Writer, x: ir.Value, zeros: int) -> ir.Value:
    return op.Pad(x, [0, zeros], None, [-1]) if zeros else x


def _sorted_into_blocks(group: Array, block: int) -> tuple[Array, Array]:
    """The rows in an order that gives each block one group, and that group. `len(group)` fills the gaps."""
    members = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])
    filled = [np.pad(rows, (0, -len(rows) % block), constant_values=len(group)) for rows in members]
    return np.concatenate(filled), np.repeat(np.arange(len(filled)), [len(rows) // block for rows in filled])


def _bits(node: ir.Node) -> int:
    bits: int = attribute(node, "bits", 4)
    if bits not in (2, 4, 8):
        raise Unsupported(f"weights of {bits} bits are not lowered; quantize to 2, 4 or 8")
    return bits


def _unpacked(packed: Array, bits: int) -> Array:
    """The fields of each byte along the last axis, lowest first."""
    fields = [packed >> at & (1 << bits) - 1 for at in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*packed.shape[:-1], -1)


def _contents(value: ir.Value | None) -> Array:
    """Looks through a Reshape, which is left unfolded on a large table that is tied to a product's weights."""
    if (reshape := made_by(value, "Reshape")) and (shape := constant(reshape.inputs[1])) is not None and all(shape):
        return _contents(reshape.inputs[0]).reshape(shape)
    if (contents := constant(value)) is None:
        raise Unsupported(_NOT_CONSTANT)
    return contents
