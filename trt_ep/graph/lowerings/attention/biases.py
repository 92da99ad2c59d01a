"""Works out, from the nodes that compute an attention bias, how large its entries can be.

A model adds its bias to the scores in float32, and the size of an entry decides what is left of a score. A moderate
entry leaves the score as it is. A swamping entry leaves nothing of it. An entry between the two, such as -1e8, rounds
the score to a coarse grid, which only the same float32 addition reproduces.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_ep.graph.nodes import attribute, constant, made_by, op_of, required
from trt_ep.graph.types import static_sizes
from trt_ep.spec.dtypes import Array

SWAMPING = 2.0**40
"""Float32's rounding loses every float16 score that is added to an entry of this magnitude."""

_MODERATE = 2.0**17  # An entry of this magnitude rounds a score by less than 1/100.
_SMALL = 1024.0  # An entry of this magnitude can be added to a score in float16 without overflow.
_LARGEST_HALF = float(np.finfo(np.float16).max)
_MOST_MASK_VALUES = 2
_MOST_NODES = 128

_MOVING = ("Cast", "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Gather")
# Each entry of these operators' results has about the magnitude of an entry of one of their float operands.
_KEEPING_MAGNITUDES = (*_MOVING, "Add", "Sub", "Neg", "Min", "Max", "Where", "Concat", "Pad", "Trilu", "ScatterND")


class _Entries(NamedTuple):
    """What is known of the entries of a float tensor."""

    magnitudes: frozenset[float]
    is_mask: bool
    """Whether the tensor only marks keys, and holds no learned or measured values."""


def can_shift(bias: ir.Value) -> bool:
    """Returns whether the bias can be shifted and clipped into float16's range, with the same result."""
    entries = _entries(bias, {})
    if entries is None:
        return False
    if any(_MODERATE < magnitude < SWAMPING for magnitude in entries.magnitudes):
        return False
    # Rows that are swamped need their queries zeroed. TensorRT-RTX's builder fails with "vector larger than max_size"
    # when it merges that step with the shift of a bias that differs between heads.
    return not may_swamp(bias) or (entries.is_mask and not _has_heads(bias))


def may_swamp(bias: ir.Value) -> bool:
    """Returns whether the bias may have a finite entry that swamps a score."""
    entries = _entries(bias, {})
    return entries is None or any(SWAMPING <= magnitude < math.inf for magnitude in entries.magnitudes)


def is_small_table(bias: ir.Value) -> bool:
    """Returns whether all entries of the bias come from one constant whose entries are small."""
    source: ir.Value | None = bias
    while node := made_by(source, *_MOVING):
        source = node.inputs[0]
    table = constant(source)
    return table is not None and bool(np.abs(table.astype(np.float32)).max(initial=0) < _SMALL)


def terms(bias: ir.Value) -> list[ir.Value]:
    """Splits the sum of a learned bias and a mask, as T5 has it, which is far larger than either term.

    Returns the learned bias and then the mask, or the bias alone if it is no such sum.
    """
    total = made_by(bias, "Add")
    if total is None:
        return [bias]
    first, second = required(total, 2)
    if _is_plain_mask(first) == _is_plain_mask(second):
        return [bias]
    return [second, first] if _is_plain_mask(first) else [first, second]


def _is_plain_mask(bias: ir.Value) -> bool:
    entries = _entries(bias, {})
    return entries is not None and entries.is_mask and can_shift(bias)


def _has_heads(bias: ir.Value) -> bool:
    sizes = static_sizes(bias) or []
    return len(sizes) >= 3 and sizes[-3] not in (None, 1)


def _entries(value: ir.Value, seen: dict[ir.Value, _Entries | None]) -> _Entries | None:
    """Returns what is known of the value's entries, or None if they can be anything. `seen` has earlier answers."""
    if value not in seen and len(seen) < _MOST_NODES:
        seen[value] = None
        seen[value] = _derived_entries(value, seen)
    entries = seen.get(value)
    if entries is None and value.dtype == ir.DataType.FLOAT16:
        return _Entries(frozenset([_LARGEST_HALF]), is_mask=False)
    return entries


def _derived_entries(value: ir.Value, seen: dict[ir.Value, _Entries | None]) -> _Entries | None:
    known = constant(value)
    if known is not None:
        return _constant_entries(known)
    node = value.producer()
    if node is None:
        return None
    if op_of(node) == "ConstantOfShape":
        fill = attribute(node, "value")
        return _constant_entries(np.zeros(1) if fill is None else fill.numpy())
    if op_of(node) not in (*_KEEPING_MAGNITUDES, "Mul"):
        return None

    operands = []
    for operand in node.inputs:
        if operand is None or (operand.dtype is not None and not operand.dtype.is_floating_point()):
            continue
        entries = _entries(operand, seen)
        if entries is None:
            return None
        operands.append(entries)
    if not operands:  # The node is a Cast of bools or integers, which in a mask are 0 and 1.
        return _Entries(frozenset([1.0]), is_mask=True)

    is_mask = all(each.is_mask for each in operands)
    if node.op_type == "Mul":
        left, right = operands
        return _Entries(frozenset(a * b for a in left.magnitudes for b in right.magnitudes), is_mask)
    return _Entries(frozenset(magnitude for each in operands for magnitude in each.magnitudes), is_mask)


def _constant_entries(contents: Array) -> _Entries | None:
    distinct = np.unique(np.abs(contents.astype(np.float32)))
    if len(distinct) <= _MOST_MASK_VALUES:
        return _Entries(frozenset(distinct[distinct > 0].tolist()), is_mask=True)
    if distinct[-1] <= _MODERATE:
        return _Entries(frozenset([float(distinct[-1])]), is_mask=False)
    return None
