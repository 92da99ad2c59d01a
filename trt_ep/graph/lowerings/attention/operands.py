"""Looks through the scaling, transposing and repeating that exporters apply to queries, keys and values."""

from __future__ import annotations

import math

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import fixed_size
from trt_ep.graph.nodes import attribute, constant, made_by, operands, scalar
from trt_ep.graph.rewrite import Writer

_Entry = int | tuple[ir.Value, int] | None
"""One size in a shape operand: a number, an axis of some tensor, or unknown."""


def unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """Returns a tensor, and the constant factor by which `value` differs from it."""
    factor = 1.0
    while node := made_by(value, "Mul", "Div", "Cast", "Identity"):
        source, other = operands(node, 2)
        if node.op_type == "Mul" and scalar(other) is None:
            source, other = other, source
        number = 1.0 if other is None else scalar(other)
        if source is None or not number or source.shape is None or len(source.shape) != len(value.shape or ()):
            break
        if node.op_type == "Cast" and not _widens(source, value):
            break
        factor *= 1 / number if node.op_type == "Div" else number
        value = source
    return value, factor


def untransposed(op: Writer, keys: ir.Value) -> ir.Value:
    """Returns the keys with their last two axes swapped back, so that the channels come last."""
    rank = len(keys.shape or ())
    swap = [*range(rank - 2), rank - 1, rank - 2]
    transpose = made_by(keys, "Transpose")
    if transpose and list(attribute(transpose, "perm", ())) == swap and transpose.inputs[0] is not None:
        return transpose.inputs[0]
    return _before_dynamo_transpose(keys) or op.Transpose(keys, perm=swap)


def unrepeated(heads: ir.Value) -> ir.Value:
    """Returns grouped keys or values as they were before each head was repeated for the queries of its group."""
    merge = made_by(heads, "Reshape")
    repeat = merge and made_by(merge.inputs[0], "Expand")
    new_axis = repeat and made_by(repeat.inputs[0], "Unsqueeze")
    if not (merge and new_axis) or (source := new_axis.inputs[0]) is None or len(source.shape or ()) != 4:
        return heads
    axes = attribute(new_axis, "axes") or constant(operands(new_axis, 2)[1])
    groups, repeats = head_count(source), _entries(repeat.inputs[1])[2:3] if repeat else []
    if axes is None or list(axes) != [2] or not groups or not repeats or not isinstance(repeats[0], int):
        return heads
    is_repetition = head_count(heads) == groups * repeats[0] and fixed_size(heads, 3) == fixed_size(source, 3)
    return source if is_repetition else heads


def head_count(heads: ir.Value | None, axis: int = 1) -> int | None:
    """Returns the size of the axis of heads. Inference loses it where a Reshape splits the channels with a -1."""
    if heads is None or len(heads.shape or ()) != 4:
        return None
    if size := fixed_size(heads, axis):
        return size
    node = heads.producer()
    if node is None or node.domain:
        return None
    if node.op_type == "Transpose" and attribute(node, "perm"):
        return head_count(node.inputs[0], attribute(node, "perm")[axis])
    if node.op_type == "Reshape":
        entries = _entries(node.inputs[1])
        if len(entries) == 4 and isinstance(stated := entries[axis], int) and stated > 0:
            return stated
        width, channels = fixed_size(node.inputs[0], -1), fixed_size(heads, 3)
        splits_channels = axis == 2 and entries[2:3] == [-1] and len(getattr(node.inputs[0], "shape", ())) == 3
        return width // channels if splits_channels and width and channels else None
    if node.op_type in ("Add", "Mul", "Div"):
        left, right = node.inputs
        if len(getattr(left, "shape", None) or ()) < 4:
            return head_count(right, axis)
        count = head_count(left, axis)
        return count if count != 1 else head_count(right, axis) or 1
    keeps_axis = node.op_type in ("Cast", "Identity", "LayerNormalization", "RMSNormalization", "RotaryEmbedding")
    if keeps_axis or (node.op_type == "Concat" and attribute(node, "axis") % 4 != axis):
        return head_count(node.inputs[-1 if node.op_type == "Concat" else 0], axis)
    return None


def _widens(source: ir.Value, result: ir.Value) -> bool:
    if source.dtype is None or result.dtype is None or not source.dtype.is_floating_point():
        return False
    return source.dtype == result.dtype or source.dtype.bitwidth < result.dtype.bitwidth


def _before_dynamo_transpose(keys: ir.Value) -> ir.Value | None:
    """The dynamo exporter flattens the keys to rank 3, transposes them, and gives them their leading axes back."""
    restore = made_by(keys, "Reshape")
    transpose = restore and made_by(restore.inputs[0], "Transpose")
    flatten = transpose and made_by(transpose.inputs[0], "Reshape")
    if not (restore and transpose and flatten) or list(attribute(transpose, "perm", ())) != [0, 2, 1]:
        return None
    source = flatten.inputs[0]
    if source is None or len(source.shape or ()) != 4:
        return None
    sizes = [fixed_size(source, axis) or (source, axis) for axis in range(4)]
    is_flattened = _entries(flatten.inputs[1])[1:] == sizes[2:]
    return source if is_flattened and _entries(restore.inputs[1]) == [*sizes[:2], sizes[3], sizes[2]] else None


def _entries(shape: ir.Value | None) -> list[_Entry]:
    """Returns what is known of each size in a shape operand, or nothing if not even their number is known."""
    if (known := constant(shape)) is not None:
        return list(known.ravel().tolist())
    node = shape.producer() if shape is not None else None
    if node is None or shape is None:
        return []
    source = node.inputs[0] if node.inputs else None
    if node.op_type == "Shape" and source is not None and source.shape is not None:
        sizes: list[_Entry] = [fixed_size(source, axis) or (source, axis) for axis in range(len(source.shape))]
        return sizes[attribute(node, "start", 0) : attribute(node, "end")]
    if node.op_type == "Concat" and all(parts := [_entries(part) for part in node.inputs]):
        return [entry for part in parts for entry in part]
    if node.op_type == "Reshape":
        return _entries(source)
    if node.op_type == "Slice" and len(node.inputs) == 3:
        start, end = constant(node.inputs[1]), constant(node.inputs[2])
        if start is not None and end is not None:
            return _entries(source)[start.item() : end.item()]
    if node.op_type == "Where" and (sizes := _entries(node.inputs[2])):  # The tracing exporter replaces each -1 so.
        return [size if isinstance(size, int) and size > 0 else None for size in sizes]
    is_sized = shape.shape is not None and shape.shape.is_static()
    return [None] * math.prod(shape.shape.numpy()) if shape.shape is not None and is_sized else []
