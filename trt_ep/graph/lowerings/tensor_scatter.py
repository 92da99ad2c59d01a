"""A TensorScatter that TensorRT's in-place layer does not fit becomes a ScatterElements, which makes a copy."""

from __future__ import annotations

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, operands
from trt_ep.graph.rewrite import Results, Rules, Unsupported, Writer
from trt_ep.graph.types import static_sizes

rules = Rules()


@rules.on("TensorScatter")
def _copying_scatter(op: Writer, node: ir.Node) -> Results:
    cache, update, starts = operands(node, 3)
    if cache is None or cache.shape is None:
        raise Unsupported("the rank of its cache is unknown")
    rank = len(cache.shape)
    axis = attribute(node, "axis", -2) % rank
    is_circular = attribute(node, "mode", "linear") == "circular"
    if (rank, axis, is_circular) == (4, 2, False) and node.graph is op.model.graph and _can_be_overwritten(cache, node):
        return None
    length = op.Squeeze(op.Shape(update, start=axis, end=axis + 1), [0])
    slots = op.Unsqueeze(op.Range(0, length, 1), [other for other in range(rank) if other != axis])
    if starts is not None:
        slots = op.Add(slots, op.Unsqueeze(op.cast(starts, ir.DataType.INT64), list(range(1, rank))))
    if is_circular:
        slots = op.Mod(slots, op.Shape(cache, start=axis, end=axis + 1))
    return op.ScatterElements(cache, op.Expand(slots, op.Shape(update)), update, axis=axis)


def _can_be_overwritten(cache: ir.Value, node: ir.Node) -> bool:
    """Returns whether the cache has a fixed size, enters and leaves the engine, and has no other reader."""
    is_fixed = None not in (static_sizes(cache) or ())[1:] and bool(cache.dtype and cache.dtype.is_floating_point())
    is_own = all(reader is node or reader.op_type == "Shape" for reader in cache.consumers())
    crosses = cache.is_graph_input() and not cache.is_graph_output() and node.outputs[0].is_graph_output()
    return is_fixed and is_own and crosses
