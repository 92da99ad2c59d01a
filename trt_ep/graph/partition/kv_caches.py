"""Key-value caches: inputs that a node turns into outputs in a way that TensorRT can do in place."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from trt_ep.graph.nodes import attribute, op_of, operands
from trt_ep.graph.types import static_sizes

_ATTENTION = "com.microsoft.GroupQueryAttention"


def caches_of_free_length(model: ir.Model) -> dict[str, str]:
    """Each cache input of free length, with its output. Only an engine built for its length updates it in place."""
    return {
        old.name or "": new.name or ""
        for node, old, new in _updates(model)
        if op_of(node) == _ATTENTION or None in (static_sizes(old) or ())[1:]
    }


def fix_head_dimensions(model: ir.Model) -> None:
    """Fixes each cache's head count and size where an exporter left them free, so that users need not know them."""
    for node, old, _ in _updates(model):
        query, key = operands(node, 2)
        heads, kv_heads = attribute(node, "num_heads", 0), attribute(node, "kv_num_heads", 0)
        width = (static_sizes(query) or [None])[-1] if query is not None and query.dtype == old.dtype else None
        if op_of(node) == _ATTENTION and width and heads > 0 and kv_heads > 0 and len(old.shape or ()) == 4:
            assert old.shape is not None
            head = width // (heads if key is not None else heads + 2 * kv_heads)
            fixed = (None, kv_heads, None, head)
            old.shape = ir.Shape(
                [s if isinstance(s, int) or n is None else n for s, n in zip(old.shape, fixed, strict=True)]
            )


def _updates(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Value, ir.Value]]:
    for node in model.graph:
        first = {_ATTENTION: (3, 1), "TensorScatter": (0, 0)}.get(op_of(node))
        count = 2 if op_of(node) == _ATTENTION else 1
        for old, new in zip(node.inputs[first[0] :][:count], node.outputs[first[1] :], strict=False) if first else ():
            if old is not None and old.is_graph_input() and new.is_graph_output():
                yield node, old, new
