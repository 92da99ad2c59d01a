"""Finds KV caches: the inputs that a node updates and gives out, in a way that TensorRT can do in place."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, op_of, operands
from trt_ep.graph.types import static_sizes

_ATTENTION = "com.microsoft.GroupQueryAttention"
# For each operator, this has the positions of each cache among its inputs and among its outputs.
_CACHE_POSITIONS = {_ATTENTION: ((3, 1), (4, 2)), "TensorScatter": ((0, 0),)}


def caches_of_free_length(model: ir.Model) -> dict[str, str]:
    """Returns the output's name for each cache input of free length.

    An engine updates such a cache in place only if it was built for the cache's length.
    """
    return {
        old.name or "": new.name or ""
        for node, old, new in _updates(model)
        if op_of(node) == _ATTENTION or None in (static_sizes(old) or ())[1:]
    }


def fix_head_dimensions(model: ir.Model) -> None:
    """Fixes each cache's head count and size where an exporter left them free, so that users need not know them."""
    for node, old, _ in _updates(model):
        if op_of(node) != _ATTENTION or old.shape is None or len(old.shape) != 4:
            continue
        query, key = operands(node, 2)
        if query is None or query.dtype != old.dtype:  # A quantized cache may pack several numbers in one element.
            continue
        width = (static_sizes(query) or [None])[-1]
        heads = attribute(node, "num_heads", 0)
        kv_heads = attribute(node, "kv_num_heads", 0)
        if not width or heads <= 0 or kv_heads <= 0:
            continue
        heads_in_query = heads if key is not None else heads + 2 * kv_heads
        dims = list(old.shape)
        for axis, size in ((1, kv_heads), (3, width // heads_in_query)):
            if not isinstance(dims[axis], int):
                dims[axis] = size
        old.shape = ir.Shape(dims)


def _updates(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value, ir.Value]]:
    """Yields each node that updates a cache, with the model's input and output for that cache."""
    for node in model.graph:
        for input_position, output_position in _CACHE_POSITIONS.get(op_of(node), ()):
            if input_position >= len(node.inputs) or output_position >= len(node.outputs):
                continue
            old = node.inputs[input_position]
            new = node.outputs[output_position]
            if old is not None and old.is_graph_input() and new.is_graph_output():
                yield node, old, new
