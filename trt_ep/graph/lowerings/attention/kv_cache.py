"""GroupQueryAttention's cache, in which each row of the batch has a length of its own.

Those lengths are data. They decide indices and masks here, and never a shape.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from trt_ep.graph.lowerings.heads import Size, count_up, shape_from, size_of
from trt_ep.graph.rewrite import Writer


class CacheLayout(NamedTuple):
    """Where each slot of a cache comes from. Both broadcast to [batch, heads, slots, head_size]."""

    source: ir.Value
    is_filled: ir.Value


def appending(op: Writer, kept: ir.Value, written: ir.Value, new_length: ir.Value, slots: ir.Value) -> CacheLayout:
    """Returns the layout of a cache that has `kept` entries of the past, and then `written` new ones.

    It indexes a tensor that has the `new_length` new entries first, and the past after them.
    """
    slot = _along_slots(op, slots)
    is_filled = op.Less(slot, op.Add(kept, written))
    is_past = op.Less(slot, kept)
    in_past = op.Add(slot, op.Cast(new_length, to=ir.DataType.INT32))
    source = op.Where(is_past, in_past, op.Sub(slot, kept))
    return CacheLayout(op.Where(is_filled, source, 0), is_filled)


def evicting(op: Writer, dropped: ir.Value, length: ir.Value, slots: ir.Value) -> CacheLayout:
    """Returns the layout that keeps a cache's `length` entries, but for the `dropped` oldest."""
    source = op.Add(_along_slots(op, slots), dropped)
    is_filled = op.Less(source, length)
    return CacheLayout(op.Where(is_filled, source, 0), is_filled)


def evicted(op: Writer, length: ir.Value, capacity: ir.Value, window: int) -> ir.Value:
    """Returns how many of `length` tokens a window-sized cache has dropped.

    Each time the cache is full, it drops at once all tokens that lie outside the window.
    """
    capacity = op.Cast(capacity, to=ir.DataType.INT32)
    at_once = op.Max(op.Sub(capacity, window - 1), 1)
    excess = op.Max(op.Sub(length, capacity), 0)
    return op.Mul(op.Div(op.Add(excess, op.Sub(at_once, 1)), at_once), at_once)


def take(op: Writer, entries: ir.Value, layout: CacheLayout, heads: int, slots: ir.Value, head_size: Size) -> ir.Value:
    """Returns a new cache with the entries in this layout.

    Slots that are not filled are zero, because a weight of 0 would not hide a NaN in them.
    """
    source = op.Expand(layout.source, shape_from(op, size_of(op, entries, 0), heads, slots, head_size))
    return op.Where(layout.is_filled, op.GatherElements(entries, source, axis=2), 0)


def cleared_from(op: Writer, cache: ir.Value, lengths: ir.Value) -> ir.Value:
    """Returns the cache with zeros after each row's int32 length. An earlier request may have left a NaN there."""
    is_filled = op.Less(_along_slots(op, size_of(op, cache, 2)), op.Reshape(lengths, [-1, 1, 1, 1]))
    return op.Where(is_filled, cache, 0)


def encode(op: Writer, entries: ir.Value, scale: ir.Value | None) -> ir.Value:
    """Returns the codes of an int8 cache as floats, or the entries themselves if there is no scale."""
    if scale is None:
        return entries
    return op.Clip(op.Round(op.Div(op.cast(entries, scale.dtype), scale)), -128, 127)


def decode(op: Writer, cache: ir.Value, scale: ir.Value | None, dtype: ir.DataType | None) -> ir.Value:
    """Reverses `encode`, and returns the entries in this type."""
    if scale is None:
        return cache
    return op.cast(op.Mul(cache, scale), dtype)


def write_in_place(op: Writer, past: ir.Value, new: ir.Value, offsets: ir.Value) -> ir.Value:
    """Writes the new entries into the past at each row's offset, and returns the present.

    The node becomes TensorRT's KVCacheUpdate if `past` is an input of the engine and the result is an output.
    """
    return op.node("TensorScatter", [past, new, offsets], {"axis": 2}, version=24).outputs[0]


def _along_slots(op: Writer, slots: ir.Value) -> ir.Value:
    """Returns each slot's index, as [1, 1, slots, 1]."""
    return op.Unsqueeze(count_up(op, slots), [0, 1, 3])
