"""Sizes, ranges and the split into heads, which all the attention lowerings need.

No Reshape here has a -1, which is ambiguous for an empty tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar, cast

import onnx_ir as ir

from trt_ep.graph.context import ModelContext, NodeContext, ValueContext
from trt_ep.graph.rewrite import Unsupported, Writer
from trt_ep.graph.types import static_sizes

Size = int | ir.Value
"""A size that is known now, or else an int64 vector of one element."""
_Values = TypeVar("_Values", bound=Sequence[ir.Value | None])


def rank_of(value: ir.Value, what: str) -> int:
    """Returns the value's rank. Raises Unsupported if it is unknown, since a rule cannot then tell its forms apart."""
    if value.shape is None:
        raise Unsupported(f"the rank of its {what} is unknown")
    return len(value.shape)


def fixed_size(value: ir.Value | None, axis: int) -> int | None:
    """Returns the size of an axis, or None if the value is left out or the size is not fixed."""
    sizes = None if value is None else static_sizes(value)
    return sizes[axis] if sizes else None


def size_of(op: Writer, value: ir.Value, axis: int) -> ir.Value:
    """Returns the size of an axis, as a vector of one element."""
    return op.Shape(value, start=axis, end=axis + 1 or None)


def shape_from(op: Writer, *sizes: Size) -> ir.Value:
    """Returns the sizes as one vector."""
    if all(isinstance(size, int) for size in sizes):
        return op.constant(sizes, ir.DataType.INT64)
    return op.Concat(*([size] if isinstance(size, int) else size for size in sizes), axis=0)


def times(op: Writer, size: Size, factor: int) -> Size:
    """Returns the product, which is a plain integer if the size is."""
    return size * factor if isinstance(size, int) else op.Mul(size, factor)


def count_up(op: Writer, length: ir.Value) -> ir.Value:
    """Returns the int32 vector 0, 1, ..., length - 1."""
    return op.Range(0, op.Cast(op.Squeeze(length, [0]), to=ir.DataType.INT32), 1)


def head_size_of(op: Writer, hidden: ir.Value, heads: int, known: int | None = None) -> Size:
    """Returns the width of each of the heads that lie side by side on the last axis."""
    if width := fixed_size(hidden, -1):
        if width % heads:
            raise Unsupported(f"its width, {width}, is not a multiple of its {heads} heads")
        return width // heads
    return known or op.Div(size_of(op, hidden, -1), heads)


def split_heads(op: Writer, hidden: ir.Value, heads: Size, head_size: Size) -> ir.Value:
    """Rearranges [batch, length, heads * head_size] to [batch, heads, length, head_size]."""
    return op.Transpose(op.Reshape(hidden, shape_from(op, 0, 0, heads, head_size)), perm=[0, 2, 1, 3])


def join_heads(op: Writer, split: ir.Value, width: Size) -> ir.Value:
    """Reverses `split_heads`."""
    return op.Reshape(op.Transpose(split, perm=[0, 2, 1, 3]), shape_from(op, 0, 0, width))


def cut(op: Writer, value: ir.Value, widths: Sequence[int], axis: int = -1) -> list[ir.Value]:
    """Returns consecutive slices of these widths. Each has its own node, which is dropped if nothing reads it."""
    return [op.Slice(value, [start], [end], [axis]) for start, end in pairwise(accumulate(widths, initial=0))]


def axis_identity(value: ir.Value, axis: int) -> Hashable:
    """Returns a key that is equal for two axes that are known to be equally long."""
    size = None if value.shape is None else value.shape[axis]
    name: Hashable = getattr(size, "value", size)
    return (value, axis) if name is None else name


def cache_identity(past: ir.Value | None, axis: int) -> Hashable:
    """Returns a key that is equal for two caches that the file declares equally long.

    If a run gives them different lengths, the mask that they share fails to broadcast.
    """
    if past is None:
        return None
    declared = ValueContext(past).declared_axis_names.get(axis, "")
    is_named = declared.isidentifier() and declared != "None" and fixed_size(past, axis) is None
    return declared if is_named else axis_identity(past, axis)


def shared(op: Writer, node: ir.Node, key: Hashable, make: Callable[[], _Values]) -> _Values:
    """Returns what `make` gave for an earlier node with this key, or else calls it.

    TensorRT does not notice that all layers compute the same mask, so they share one.
    """
    made = ModelContext(op.model).shared_values
    key = (key, node.graph, NodeContext(node).wants_fp16)
    if key not in made or any(map(_was_discarded, made[key])):
        made[key] = make()
    return cast(_Values, made[key])


def _was_discarded(value: ir.Value | None) -> bool:
    return value is not None and value.producer() is not None and value.graph is None
