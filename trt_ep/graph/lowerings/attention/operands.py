"""Looks through the scaling, transposing and repeating that exporters apply to queries, keys and values."""

from __future__ import annotations

import math
from collections.abc import Hashable

import onnx_ir as ir

from trt_ep.graph.context import ValueContext
from trt_ep.graph.lowerings.heads import fixed_size
from trt_ep.graph.nodes import attribute, constant, made_by, operands, scalar
from trt_ep.graph.rewrite import Writer

_Entry = int | tuple[ir.Value, int] | None
"""One size in a shape operand: a number, an axis of some tensor, or unknown."""

_KEEPING_SHAPE = ("Cast", "Identity", "LayerNormalization", "RMSNormalization", "RotaryEmbedding")


def unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """Returns a tensor, and the constant factor by which `value` differs from it."""
    factor = 1.0
    while node := made_by(value, "Mul", "Div", "Cast", "Identity"):
        source, other = operands(node, 2)
        if node.op_type == "Mul" and scalar(other) is None:
            other, source = operands(node, 2)
        number = 1.0 if other is None else scalar(other)
        if source is None or not number or source.shape is None or _rank(source) != _rank(value):
            break
        if node.op_type == "Cast" and not _widens(source, value):
            break
        factor *= 1 / number if node.op_type == "Div" else number
        value = source
    return value, factor


def untransposed(op: Writer, keys: ir.Value) -> ir.Value:
    """Returns the keys with their last two axes swapped back, so that the channels come last."""
    rank = _rank(keys)
    swap = [*range(rank - 2), rank - 1, rank - 2]
    transpose = made_by(keys, "Transpose")
    if transpose and list(attribute(transpose, "perm", ())) == swap and transpose.inputs[0] is not None:
        return transpose.inputs[0]
    return _before_dynamo_transpose(keys) or op.Transpose(keys, perm=swap)


def grouped(key: ir.Value, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns keys and values as they were before each head was repeated for the queries of its group.

    Returns them as they are unless both were repeated, and equally often.
    """
    key_groups = _before_repetition(key)
    value_groups = _before_repetition(value)
    if key_groups is None or value_groups is None or head_count(key_groups) != head_count(value_groups):
        return key, value
    return key_groups, value_groups


def head_count(heads: ir.Value | None, axis: int = 1) -> int | None:
    """Returns the size of the axis of heads, or None if it is unknown.

    Shape inference loses it where a Reshape splits the channels with a -1, so this looks at the nodes before.
    """
    if heads is None or _rank(heads) != 4:
        return None
    size = fixed_size(heads, axis)
    node = heads.producer()
    if size or node is None or node.domain:
        return size
    if node.op_type == "Transpose" and attribute(node, "perm"):
        return head_count(node.inputs[0], attribute(node, "perm")[axis])
    if node.op_type == "Reshape":
        return _reshaped_head_count(node, axis)
    if node.op_type in ("Add", "Mul", "Div"):
        return _broadcast_head_count(node, axis)
    if node.op_type == "Concat" and attribute(node, "axis") % 4 != axis:
        return head_count(node.inputs[-1], axis)
    if node.op_type in _KEEPING_SHAPE:
        return head_count(node.inputs[0], axis)
    return None


def with_head_count(op: Writer, heads: ir.Value, count: int | None) -> ir.Value:
    """Returns the operand with its number of heads stated, if that is known. TensorRT's Attention needs it fixed."""
    if not count or fixed_size(heads, 1):
        return heads
    return op.Reshape(heads, [0, count, 0, 0])


def batch_identity(value: ir.Value) -> Hashable:
    """Returns something that is equal for two tensors that are meant to have one batch size.

    That is the declared name of the first axis of the input from which the tensor comes, or else that input itself.
    It is a guess, and the fallback answers a run that proves it wrong.
    """
    while (node := value.producer()) is not None:
        computed = [each for each in node.inputs if each is not None and each.const_value is None]
        if not computed:
            break
        value = computed[-1] if node.op_type in ("Concat", "Where") else computed[0]
    name = ValueContext(value).declared_axis_names.get(0)
    return name or value


def _rank(value: ir.Value | None) -> int:
    """Returns the value's rank, or 0 if it is unknown."""
    if value is None or value.shape is None:
        return 0
    return len(value.shape)


def _reshaped_head_count(reshape: ir.Node, axis: int) -> int | None:
    entries = _entries(reshape.inputs[1])
    if len(entries) != 4:
        return None
    stated = entries[axis]
    if isinstance(stated, int) and stated > 0:
        return stated
    width = fixed_size(reshape.inputs[0], -1)
    channels = fixed_size(reshape.outputs[0], 3)
    splits_channels = axis == 2 and stated == -1 and _rank(reshape.inputs[0]) == 3
    if splits_channels and width and channels:
        return width // channels
    return None


def _broadcast_head_count(node: ir.Node, axis: int) -> int | None:
    left, right = node.inputs
    if _rank(left) < 4:
        return head_count(right, axis)
    count = head_count(left, axis)
    if count == 1:
        return head_count(right, axis) or 1
    return count


def _widens(source: ir.Value, result: ir.Value) -> bool:
    """Returns whether a Cast from `source` to `result` keeps every value."""
    if source.dtype is None or result.dtype is None or not source.dtype.is_floating_point():
        return False
    return source.dtype == result.dtype or source.dtype.bitwidth < result.dtype.bitwidth


def _chain(value: ir.Value, *op_types: str) -> list[ir.Node] | None:
    """Returns the nodes that lead to the value through their first inputs, last first, if they have these operators."""
    nodes = []
    source: ir.Value | None = value
    for op_type in op_types:
        node = made_by(source, op_type)
        if node is None:
            return None
        nodes.append(node)
        source = node.inputs[0]
    return nodes


def _before_repetition(heads: ir.Value) -> ir.Value | None:
    """Returns the tensor of which each head was repeated to give this one, or None if there is none."""
    nodes = _chain(heads, "Reshape", "Expand", "Unsqueeze")
    if nodes is None:
        return None
    _, repeat, new_axis = nodes
    source = new_axis.inputs[0]
    axes = attribute(new_axis, "axes") or constant(operands(new_axis, 2)[1])
    groups = head_count(source)
    sizes = _entries(repeat.inputs[1])
    if axes is None or list(axes) != [2] or not groups or len(sizes) != 5 or not isinstance(sizes[2], int):
        return None
    if head_count(heads) != groups * sizes[2] or fixed_size(heads, 3) != fixed_size(source, 3):
        return None
    return source


def _before_dynamo_transpose(keys: ir.Value) -> ir.Value | None:
    """Returns the keys as they were before the dynamo exporter's transposition, or None if it did not write one.

    That exporter flattens the keys to rank 3, transposes them, and gives them their leading axes back.
    """
    nodes = _chain(keys, "Reshape", "Transpose", "Reshape")
    if nodes is None:
        return None
    restore, transpose, flatten = nodes
    source = flatten.inputs[0]
    if source is None or _rank(source) != 4 or list(attribute(transpose, "perm", ())) != [0, 2, 1]:
        return None
    batch, heads, length, channels = _own_entries(source)
    is_flattened = _entries(flatten.inputs[1])[1:] == [length, channels]
    is_restored = _entries(restore.inputs[1]) == [batch, heads, channels, length]
    return source if is_flattened and is_restored else None


def _own_entries(value: ir.Value) -> list[_Entry]:
    """Returns the entries of the value's own shape."""
    return [fixed_size(value, axis) or (value, axis) for axis in range(_rank(value))]


def _entries(shape: ir.Value | None) -> list[_Entry]:
    """Returns what is known of each size in a shape operand, or nothing if not even their number is known."""
    known = constant(shape)
    if known is not None:
        return list(known.ravel().tolist())
    node = shape.producer() if shape is not None else None
    if node is None or shape is None:
        return []
    entries = _computed_entries(node)
    if entries or shape.shape is None or not shape.shape.is_static():
        return entries
    return [None] * math.prod(shape.shape.numpy())


def _computed_entries(node: ir.Node) -> list[_Entry]:
    """Returns what is known of each size that the node gives, or nothing if the node tells nothing."""
    (source,) = operands(node, 1)
    if node.op_type == "Shape" and source is not None:
        return _own_entries(source)[attribute(node, "start", 0) : attribute(node, "end")]
    if node.op_type == "Reshape":
        return _entries(source)
    if node.op_type == "Concat":
        parts = [_entries(part) for part in node.inputs]
        if all(parts):
            return [entry for part in parts for entry in part]
    if node.op_type == "Slice" and len(node.inputs) == 3:
        start = constant(node.inputs[1])
        end = constant(node.inputs[2])
        if start is not None and end is not None:
            return _entries(source)[start.item() : end.item()]
    if node.op_type == "Where":  # The tracing exporter replaces each -1 in the shape of an Expand with a Where.
        return [size if isinstance(size, int) and size > 0 else None for size in _entries(node.inputs[2])]
    return []
