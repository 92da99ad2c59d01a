"""ONNX Runtime's RotaryEmbedding, as ONNX's."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trt_ep.graph.lowerings.heads import (
    Size,
    count_up,
    fixed_size,
    head_size_of,
    join_heads,
    rank_of,
    shape_from,
    size_of,
    split_heads,
)
from trt_ep.graph.nodes import attribute, required
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer

rules = Rules()

_UNKNOWN_WIDTH = "TensorRT must know the width of its cos_cache; export it as a constant"


def rotate(
    op: Writer, x: ir.Value, head_size: Size, cos: ir.Value, sin: ir.Value, positions: ir.Value, interleaved: int
) -> ir.Value:
    """Rotates as many channels of [batch, heads, length, head_size] as the tables have room for."""
    pairs = fixed_size(cos, 1) or fixed_size(sin, 1)
    if not pairs:
        raise Unsupported(_UNKNOWN_WIDTH)
    cos, sin = (table if fixed_size(table, 1) else op.Reshape(table, [0, pairs]) for table in (cos, sin))
    if not isinstance(head_size, int):  # TensorRT's layer needs a fixed head size, which the rotated channels have.
        front = op.Reshape(op.Slice(x, [0], [2 * pairs], [3]), [0, 0, 0, 2 * pairs])
        rest = op.Slice(x, [2 * pairs], head_size, [3])
        return op.Concat(rotate(op, front, 2 * pairs, cos, sin, positions, interleaved), rest, axis=3)
    if not interleaved:
        return op.RotaryEmbedding(
            x, cos, sin, positions, rotary_embedding_dim=None if 2 * pairs == head_size else 2 * pairs
        )
    # The layer's own interleaved form can fail to build in front of a cache, so the channels are sorted into halves.
    order = np.r_[0 : 2 * pairs : 2, 1 : 2 * pairs : 2, 2 * pairs : head_size]
    halves = rotate(op, op.Gather(x, order, axis=3), head_size, cos, sin, positions, interleaved=0)
    return op.Gather(halves, np.argsort(order), axis=3)


@rules.on("com.microsoft.RotaryEmbedding")
def _rotary_embedding(op: Writer, node: ir.Node) -> Results:
    x, positions, cos, sin = required(node, 4)
    if attribute(node, "is_packed_batching"):
        raise Unsupported("is_packed_batching has no equal in TensorRT")
    is_split = rank_of(x, "input") == 4
    heads = attribute(node, "num_heads")
    rotated = attribute(node, "rotary_embedding_dim")
    pairs = fixed_size(cos, 1) or fixed_size(sin, 1)
    whole = 2 * pairs if pairs and not rotated else None
    head_size: Size | None
    if is_split:
        head_size = fixed_size(x, 3) or whole or size_of(op, x, 3)
        split = x if fixed_size(x, 3) else op.Reshape(x, shape_from(op, 0, 0, 0, head_size))
    else:
        head_size = whole or (head_size_of(op, x, heads) if heads else None)
        if head_size is None:
            raise Unsupported(_UNKNOWN_WIDTH)
        width = fixed_size(x, 2) or size_of(op, x, 2)
        split = split_heads(op, x, head_size_of(op, x, whole) if whole else heads, head_size)
    used = rotated or (head_size if isinstance(head_size, int) else None)
    if used and pairs != used // 2:
        cos, sin = (op.Reshape(op.Slice(table, [0], [used // 2], [1]), [0, used // 2]) for table in (cos, sin))
    if rank_of(positions, "position_ids") < 2:
        steps = op.Cast(count_up(op, size_of(op, split, 2)), to=ir.DataType.INT64)
        positions = op.Expand(op.Add(steps, positions), shape_from(op, size_of(op, x, 0), 1))
    result = rotate(op, split, head_size, cos, sin, positions, attribute(node, "interleaved", 0))
    return result if is_split else join_heads(op, result, width)
