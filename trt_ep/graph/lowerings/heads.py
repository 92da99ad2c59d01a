"""Sizes, ranges and the split into heads, which all the attention lowerings need.

No Reshape here has a -1, which is ambiguous for an empty tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import onnx_ir as ir

from trt_ep.graph.rewrite import Unsupported, Writer
from trt_ep.graph.types import static_sizes

Size = int | ir.Value
"""A size that is known now, or else an int64 vector of one element."""
_Values = TypeVar("_Values", bound=Sequence[ir.Value | None])


def rank_of(value: ir.Value, what: str) -> int:
    """The value's rank, without which the rule cannot tell its forms apart."""
    if value.shape is None:
        raise Unsupported(f"the rank of its {what} is unknown; declare the shape in the model")
    return len(value.shape)


def fixed_size(value: ir.Value | None, axis: int) -> int | None:
    """The size of an axis, if there is such a value and it is known."""
    sizes = None if value is None else static_sizes(value)
    return sizes[axis] if sizes else None


def size_of(op: Writer, value: ir.Value, axis: int) -> ir.Value:
    """The size of an axis, as a vector of one element."""
    return op.Shape(value, start=axis, end=axis + 1 or None)


def shape_from(op: Writer, *sizes: Size) -> ir.Value:
    """The sizes as one vector."""
    if all(isinstance(size, int) for size in sizes):
        return op.constant(sizes, ir.DataType.INT64)
    return op.Concat(*([size] if isinstance(size, int) else size for size in sizes), axis=0)


def times(op: Writer, size: Size, factor: int) -> Size:
    """The product, which is known now if the size is."""
    return size * factor if isinstance(size, int) else op.Mul(size, factor)


def count_up(op: Writer, length: ir.Value) -> ir.Value:
    """0, 1, ... up to a size, in int32."""
    return op.Range(0, op.Cast(op.Squeeze(length, [0]), to=ir.DataType.INT32), 1)


def head_size_of(op: Writer, hidden: ir.Value, heads: int, known: int | None = None) -> Size:
    """The width of each of the heads that lie side by side on the last axis."""
    if width := fixed_size(hidden, -1):
        if width % heads:
            raise Unsupported(f"its width, {width}, is not a multiple of its {heads} heads")
        return width // heads
    return known or op.Div(size_of(op, hidden, -1), heads)


def split_heads(op: Writer, hidden: ir.Value, heads: Size, head_size: Size) -> ir.Value:
    """From [batch, length, heads * head_size] to [batch, heads, length, head_size]."""
    return op.Transpose(op.Reshape(hidden, shape_from(op, 0, 0, heads, head_size)), perm=[0, 2, 1, 3])


def join_heads(op: Writer, split: ir.Value, width: Size) -> ir.Value:
    """The reverse of `split_heads`."""
    return op.Reshape(op.Transpose(split, perm=[0, 2, 1, 3]), shape_from(op, 0, 0, width))


def cut(op: Writer, value: ir.Value, widths: Sequence[int], axis: int = -1) -> list[ir.Value]:
    """Consecutive slices. Unlike Split's, their nodes are each dropped when nothing reads them."""
    return [op.Slice(value, [start], [end], [axis]) for start, end in pairwise(accumulate(widths, initial=0))]


def axis_identity(value: ir.Value, axis: int) -> Hashable:
    """Equal for two axes that are known to be equally long."""
    size = None if value.shape is None else value.shape[axis]
    name: Hashable = getattr(size, "value", size)
    return (value, axis) if name is None else name


def cache_identity(past: ir.Value | None, axis: int) -> Hashable:
    """Equal for two caches that the file declares equally long. If they are not, a shared mask fails to broadcast."""
    if past is None:
        return None
    declared: str = past.meta.get("axis_names", {}).get(axis, "")
    is_named = declared.isidentifier() and declared != "None" and fixed_size(past, axis) is None
    return declared if is_named else axis_identity(past, axis)


def shared(op: Writer, node: ir.Node, key: Hashable, make: Callable[[], _Values]) -> _Values:
    """What `make` gave for an earlier node with this key. TensorRT cannot tell that all layers have one mask."""
    made: dict[Hashable, Any] = op.model.meta.setdefault("shared", {})
    key = (key, node.graph, node.meta.get("half"))
    if key not in made or any(value and value.producer() and value.graph is None for value in made[key]):
        made[key] = make()
    return made[key]  # type: ignore[no-any-return]
